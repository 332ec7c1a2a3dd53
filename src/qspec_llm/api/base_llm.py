"""What `LLM` and `AsyncLLM` share: their arguments, their engine, and closing."""

import gc
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from qspec_llm.api.adapters import EngineAdapter
from qspec_llm.api.arguments import EngineArgs
from qspec_llm.api.calls import CallBuilder
from qspec_llm.api.draft_choice import drafter_advice
from qspec_llm.api.engine_thread import CLOSED
from qspec_llm.api.engines import for_embedding, open_engine
from qspec_llm.api.loading import load_model
from qspec_llm.api.tokens import TokenizerView
from qspec_llm.core import machine
from qspec_llm.core.errors import QSpecError
from qspec_llm.core.params import SamplingParams
from qspec_llm.core.results import Stats

Adapter = TypeVar("Adapter", bound=EngineAdapter)
Arguments = ParamSpec("Arguments")


def _signature_of(
    declaration: Callable[Arguments, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, Arguments], None]]:
    """Shows type checkers, editors and `help` a dataclass's fields as a constructor's arguments."""

    def decorate(constructor: Any) -> Any:
        constructor.__signature__ = inspect.signature(vars(declaration)["__init__"])
        return constructor

    return decorate


class BaseLLM(Generic[Adapter]):
    _adapter_type: type[Adapter]

    @_signature_of(EngineArgs)
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """`model` is a hub id, a folder or a GGUF file. The rest are the fields of `EngineArgs`."""
        arguments = EngineArgs.from_keywords({"model": model, **options})
        chosen = arguments.options
        if arguments.runner == "pooling":
            chosen = for_embedding(chosen)
        assets = load_model(chosen.model_ref(os.fspath(arguments.model)))
        self._engine = open_engine(assets, chosen, must_generate=False, proposer=arguments.proposer)
        self._calls = CallBuilder(arguments, assets, self._engine)
        self._adapter = self._adapter_type(self._engine)
        self._model = chosen.model_ref(assets.name), assets.config
        self._could_draft = chosen.draft_spec.auto and not (
            chosen.draft_model or self._engine.drafters
        )

    @property
    def fingerprint(self) -> str:
        """Two models with the same fingerprint give the same answers, bit for bit."""
        with self._open():
            return self._engine.fingerprint

    def get_tokenizer(self) -> TokenizerView:
        with self._open() as calls:
            return calls.tokenizer_view

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns what a call without `params` uses."""
        with self._open() as calls:
            return calls.default_params()

    def stats(self) -> Stats:
        with self._open():
            return self._adapter.stats()

    def close(self) -> None:
        """Fails the calls in progress, and gives back the memory, threads and child processes."""
        if self._adapter.close():
            self._calls.close()
            self._engine.close()
            gc.collect()  # Compiled grammars are held in cycles.
            machine.return_freed_memory()

    def __enter__(self) -> Self:
        with self._open():
            return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _open(self) -> Iterator[CallBuilder]:
        """Refuses a call after `close`, which another thread may also make during the block."""
        try:
            if not self._adapter.closed:
                yield self._calls
                return
        except Exception:
            if not self._adapter.closed:
                raise
        raise QSpecError(CLOSED) from None


def speed_advice(llm: BaseLLM[Any]) -> str | None:
    """Names the command that adds a drafter, unless there is one or the user chose the drafts."""
    return drafter_advice(*llm._model) if llm._could_draft else None
