"""The public Python API."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from numbers import Number
from typing import TYPE_CHECKING, Any

from qspec_llm.api.engines import open_engine
from qspec_llm.api.loading import load_model
from qspec_llm.core.errors import InputError, QSpecError
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.params import SamplingParams
from qspec_llm.core.results import Piece, RequestOutput, Stats
from qspec_llm.core.rows import Constraint
from qspec_llm.text.template import Message
from qspec_llm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from qspec_llm.text.grammar import Grammars

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, ready to answer. Calls from several threads are batched together.

    `model` is a hub id, a folder or a GGUF file. The keywords are the fields of
    `options.EngineOptions`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        chosen = EngineOptions.from_keywords(options)
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"model must be a hub id or a path, got {model!r:.80}")
        self._engine = open_engine(load_model(os.fspath(model), chosen.revision), chosen)
        self._turnstile, self._lock = threading.Lock(), threading.Lock()
        self._streams: dict[int, deque[Piece]] = {}
        self._abandoned: deque[RequestOutput] = deque()

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None
    ) -> list[RequestOutput]:
        """Continues a string, a list of strings, or lists of token ids."""
        listed = _prompt_list(prompts)
        results = self._complete([self._encode(prompt) for prompt in listed], params)
        for result, prompt in zip(results, listed, strict=True):
            result.prompt = prompt if isinstance(prompt, str) else None
        return results

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or a list of them."""
        many = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if many else [messages]
        encode = self._tokenizer.encode_chat
        return self._complete([encode(c, chat_template_kwargs) for c in conversations], params)

    def stream(
        self,
        prompt_or_messages: Prompt | Sequence[Message],
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Piece, None, None]:
        """Yields an answer as it is made. Closing the generator cancels it."""
        given: Any = prompt_or_messages
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            ids = self._tokenizer.encode_chat(given, chat_template_kwargs)
        else:
            ids = self._encode(given)
        (chosen,) = _params_list(params, 1)
        self._engine.check(ids, chosen)  # Here, so that a bad request fails before it is iterated.
        return self._pieces(ids, chosen, self._constraint(chosen))

    def stats(self) -> Stats:
        return self._engine.stats()

    @property
    def _tokenizer(self) -> Tokenizer:
        assert self._engine.tokenizer is not None
        return self._engine.tokenizer

    @cached_property
    def _grammars(self) -> "Grammars":
        from qspec_llm.text.grammar import Grammars  # Most runs need not load llguidance.

        return Grammars(self._tokenizer, self._engine.backend.program.vocab)

    def _constraint(self, params: SamplingParams) -> Callable[[], Constraint] | None:
        form = params.structured_outputs
        return None if form is None else self._grammars.constraint(form)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        # A waiting thread holds the turnstile, so the stepping one cannot retake the lock first.
        with ExitStack() as held:
            with self._turnstile:
                held.enter_context(self._lock)
            yield
            self._cancel_abandoned()

    def _encode(self, prompt: object) -> list[int]:
        if isinstance(prompt, str):
            # A tokenizer that adds an opening token would hide that there is nothing to continue.
            return self._tokenizer.encode(prompt) if prompt else []
        if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | Mapping):
            raise InputError(
                f"a prompt must be a string or a list of token ids, got {prompt!r:.80}"
            )
        return list(prompt)

    def _complete(self, prompts: list[list[int]], params: Params) -> list[RequestOutput]:
        requests: list[RequestOutput] = []
        listed = _params_list(params, len(prompts))
        constraints = [self._constraint(chosen) for chosen in listed]
        try:
            with self._turn():
                for prompt, chosen, constraint in zip(prompts, listed, constraints, strict=True):
                    requests.append(self._engine.add(prompt, chosen, constraint))
            for request in requests:
                while not request.finished:
                    self._step()
        finally:
            with self._turn():
                self._engine.cancel(*requests)
        return requests

    def _pieces(
        self, prompt: list[int], params: SamplingParams, constraint: Callable[[], Constraint] | None
    ) -> Generator[Piece, None, None]:
        with self._turn():
            request = self._engine.add(prompt, params, constraint)
            queue = self._streams[request.request_id] = deque()
        try:
            unfinished = params.n
            while unfinished:
                while not queue:
                    self._step()
                piece = queue.popleft()
                if piece.finish_reason == "error":
                    raise QSpecError(request.error)
                unfinished -= piece.finish_reason is not None
                yield piece
        finally:
            # The garbage collector may close a generator at any point, even inside a step.
            del self._streams[request.request_id]
            self._abandoned.append(request)
            if self._lock.acquire(blocking=False):
                try:
                    self._cancel_abandoned()
                finally:
                    self._lock.release()

    def _step(self) -> None:
        with self._turn():
            for piece in self._engine.step():
                if (queue := self._streams.get(piece.request_id)) is not None:
                    queue.append(piece)

    def _cancel_abandoned(self) -> None:
        while self._abandoned:
            self._engine.cancel(self._abandoned.popleft())


def _prompt_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], Number) else listed


def _params_list(params: object, count: int) -> list[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, Sequence) or not all(isinstance(p, SamplingParams) for p in params):
        raise InputError(f"params must be a SamplingParams or a list of them, got {params!r:.80}")
    if len(params) != count:
        raise InputError(f"there are {count} prompts but {len(params)} SamplingParams")
    return list(params)
