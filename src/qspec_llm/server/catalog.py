"""The models that a server offers: how a request's name finds one, and how that one is loaded."""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple, Protocol

from qspec_llm.engine.embedding import Embedder
from qspec_llm.engine.loop import Engine
from qspec_llm.server.cards import ModelCard, cards_of
from qspec_llm.server.host import Host
from qspec_llm.server.served import ServedModel
from qspec_llm.text.tokenizer import Tokenizer

Use = Literal["generate", "embed", "tokenize"]


class LoadedModel:
    """A model with its host. It owns the host, and the `engine` under it if one is given."""

    def __init__(self, model: ServedModel, host: Host, engine: Engine | None = None) -> None:
        self.model, self.host, self._engine = model, host, engine
        self.embedder = None
        if served := model.embedding:
            self.embedder = Embedder(served.pooling, Tokenizer(served.text, served.max_model_len))

    def close(self) -> None:
        """Ends its threads and its templates' processes, and lets go of its memory."""
        for part in (self.host, self._engine, self.model.chat, self.embedder):
            if part is not None:
                part.close()
        vars(self).clear()


class Offer(NamedTuple):
    name: str
    version: Hashable = None
    """It changes when the model is pulled again, which makes that another offer."""


class Footprint(NamedTuple):
    weight_bytes: int = 0
    """A model takes this much memory as it loads."""
    total_bytes: int = 0
    """It takes this much once its KV cache has filled."""
    on_gpu: bool = False


class LoadPlan(NamedTuple):
    footprint: Footprint
    load: Callable[[], LoadedModel]


class Catalog(Protocol):
    """Any thread may use it. Names from clients are only ever compared with its own."""

    label: str
    """The log calls the models this."""
    pinned: Sequence[Offer]
    """These are loaded at the start, and never unloaded."""

    def names(self) -> list[str]: ...

    def cards(self) -> list[ModelCard]: ...

    def card(self, name: str | None) -> ModelCard:
        """Raises ApiError if there is no such model."""

    def find(self, name: str | None, use: Use) -> Offer:
        """Raises ApiError if there is no such model, or if it is not for this use."""

    def plan(self, offer: Offer) -> LoadPlan:
        """Raises ApiError or QSpecError if the model can never be loaded as it is."""


class OneModel:
    """The catalog of a server that was started for one model, which it has loaded already."""

    def __init__(self, model: ServedModel, open_host: Callable[[], Host]) -> None:
        self._model, self._open_host = model, open_host
        self._cards = {card.name: card for card in cards_of(model)}
        self.label = model.name
        self.pinned: Sequence[Offer] = [Offer(model.name)]

    def names(self) -> list[str]:
        return list(self._cards)

    def cards(self) -> list[ModelCard]:
        return list(self._cards.values())

    def card(self, name: str | None) -> ModelCard:
        if name not in self._cards:
            self._model.check_name(name)
        return self._cards[name or self._model.name]

    def find(self, name: str | None, use: Use) -> Offer:
        check = self._model.embedding_model if use == "embed" else self._model.check_name
        check(name)
        return self.pinned[0]

    def plan(self, offer: Offer) -> LoadPlan:
        return LoadPlan(Footprint(), lambda: LoadedModel(self._model, self._open_host()))
