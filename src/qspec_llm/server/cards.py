"""What clients are told of a model. Its weights need not be loaded for that."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple, Self

from qspec_llm.chat.turns import Chat
from qspec_llm.core.errors import InputError
from qspec_llm.server.served import ModelFacts, ServedModel
from qspec_llm.text.infill import infill
from qspec_llm.text.tokenizer import Tokenizer


class Abilities(NamedTuple):
    template: str | None = None
    reasons: bool = False
    fills_in: bool = False
    sampling_defaults: Mapping[str, Any] = {}

    @classmethod
    def of(cls, tokenizer: Tokenizer, chat: Chat, sampling_defaults: Mapping[str, Any]) -> Self:
        template, fills_in = tokenizer.assets.chat_template, False
        with contextlib.suppress(InputError):
            infill(tokenizer, "", "")
            fills_in = True
        return cls(template, template is not None and chat.reasons, fills_in, sampling_defaults)


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    name: str
    created: int
    max_model_len: int
    max_length: int
    """The most tokens of a prompt and its answer that fit both the context and the cache."""
    facts: ModelFacts
    generates: bool
    embeds: bool
    abilities: Callable[[], Abilities] = Abilities
    """Finding these out takes the tokenizer and the template, so it waits until a client asks."""

    @property
    def created_at(self) -> str:
        return datetime.fromtimestamp(self.created, UTC).isoformat()


def cards_of(model: ServedModel) -> list[ModelCard]:
    """Returns a card for each of a loaded model's names, and one for its second model."""
    second = model.embedding if model.embedding and model.embedding.name != model.name else None
    card = ModelCard(
        name=model.name,
        created=model.created,
        max_model_len=model.max_model_len,
        max_length=model.max_length,
        facts=model.facts._replace(identity=lambda: model.facts.identity() or model.name),
        generates=model.generates,
        embeds=model.embedding is not None and second is None,
        abilities=partial(Abilities.of, model.tokenizer, model.chat, model.sampling_defaults),
    )
    cards = [replace(card, name=name) for name in model.names]
    if second and second.name not in model.names:
        cards.append(
            ModelCard(
                name=second.name,
                created=model.created,
                max_model_len=second.max_model_len,
                max_length=second.max_model_len,
                facts=ModelFacts(identity=lambda: second.name),
                generates=False,
                embeds=True,
            )
        )
    return cards
