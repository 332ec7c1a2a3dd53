"""The public Python API."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cached_property, lru_cache, partial
from numbers import Number
from pathlib import Path
from typing import Any

from qspec_llm.api.driver import Ask, Driver
from qspec_llm.api.engines import open_engine
from qspec_llm.api.loading import load_model
from qspec_llm.chat.conversation import Conversation
from qspec_llm.chat.template import Message, read_template
from qspec_llm.chat.turns import Chat, Turn
from qspec_llm.core.errors import InputError
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.params import SamplingParams
from qspec_llm.core.results import Piece, RequestOutput, Stats
from qspec_llm.text.grammar import Grammars
from qspec_llm.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None
Tools = Sequence[Mapping[str, Any]] | None
Template = str | os.PathLike[str] | None

KEPT_TEMPLATES = 4
"""Each has a process of its own."""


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
        self._driver = Driver(self._engine)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None
    ) -> list[RequestOutput]:
        """Continues a string, a list of strings, or lists of token ids."""
        listed = _prompt_list(prompts)
        pairs = zip(map(self._encode, listed), self._params_list(params, len(listed)), strict=True)
        results = self._driver.complete([self._ask(*pair) for pair in pairs])
        for result, prompt in zip(results, listed, strict=True):
            result.prompt = prompt if isinstance(prompt, str) else None
        return results

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        params: Params = None,
        *,
        tools: Tools = None,
        chat_template: Template = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or a list of them. `chat_template` is Jinja or a Path."""
        many = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if many else [messages]
        conversation = partial(
            Conversation,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=chat_template_kwargs or {},
        )
        turns = list(map(self._chat(chat_template).turn, map(conversation, conversations)))
        pairs = zip(turns, self._params_list(params, len(turns)), strict=True)
        results = self._driver.complete([self._ask_reply(*pair) for pair in pairs])
        for result, turn in zip(results, turns, strict=True):
            for output in result.outputs:
                parts = turn.reader().push(output.text, last=True)
                output.content, output.tool_calls = parts.whole_content, parts.calls
                output.reasoning = parts.reasoning or None
        return results

    def stream(
        self,
        prompt_or_messages: Prompt | Sequence[Message],
        params: SamplingParams | None = None,
        *,
        tools: Tools = None,
        chat_template: Template = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Piece, None, None]:
        """Yields an answer as it is made. Closing the generator cancels it."""
        given: Any = prompt_or_messages
        (chosen,) = self._params_list(params, 1)
        if not (isinstance(given, list | tuple) and given and isinstance(given[0], Mapping)):
            if tools or chat_template or add_generation_prompt or continue_final_message:
                raise InputError("the options of a conversation need messages, not a plain prompt")
            return self._pieces(self._ask(self._encode(given), chosen))
        conversation = Conversation(
            given,
            tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=chat_template_kwargs or {},
        )
        turn = self._chat(chat_template).turn(conversation)
        return _with_parts(self._pieces(self._ask_reply(turn, chosen)), turn, chosen.n)

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `params` uses."""
        return SamplingParams(**self._engine.options.sampling_defaults(self._tokenizer.assets))

    def stats(self) -> Stats:
        return self._engine.stats()

    @property
    def _tokenizer(self) -> Tokenizer:
        assert self._engine.tokenizer is not None
        return self._engine.tokenizer

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self._engine.backend.program.vocab)

    @cached_property
    def _chats(self) -> Callable[[str | None], Chat]:
        return lru_cache(KEPT_TEMPLATES)(partial(Chat, self._tokenizer))

    def _chat(self, template: object) -> Chat:
        if isinstance(template, os.PathLike):
            template = read_template(Path(template))
        if not isinstance(template, str | None):
            raise InputError(f"chat_template must be Jinja text or a Path, got {template!r:.80}")
        return self._chats(template)

    def _params_list(self, params: object, count: int) -> list[SamplingParams]:
        return _params_list(self.get_default_sampling_params() if params is None else params, count)

    def _encode(self, prompt: object) -> list[int]:
        if isinstance(prompt, str):
            # A tokenizer that adds an opening token would hide that there is nothing to continue.
            return self._tokenizer.encode_prompt(prompt) if prompt else []
        if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | Mapping):
            raise InputError(
                f"a prompt must be a string or a list of token ids, got {prompt!r:.80}"
            )
        return list(prompt)

    def _ask(self, prompt: list[int], params: SamplingParams) -> Ask:
        self._tokenizer.check_biases(params.logit_bias or {}, self._engine.backend.program.vocab)
        form = params.structured_outputs
        return Ask(prompt, params, None if form is None else self._grammars.constraint(form))

    def _ask_reply(self, turn: Turn, params: SamplingParams) -> Ask:
        return self._ask(turn.prompt, turn.params(params, self._grammars))

    def _pieces(self, ask: Ask) -> Generator[Piece, None, None]:
        self._engine.check(ask.prompt, ask.params)  # A bad request fails before it is iterated.
        return self._driver.stream(ask)


def _with_parts(
    pieces: Generator[Piece, None, None], turn: Turn, choices: int
) -> Generator[Piece, None, None]:
    readers = [turn.reader() for _ in range(choices)]
    with closing(pieces):
        for piece in pieces:
            parts = readers[piece.index].push(piece.text, last=bool(piece.finish_reason))
            piece.reasoning, piece.content, piece.tool_calls = parts
            yield piece


def _prompt_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], Number) else listed


def _params_list(params: object, count: int) -> list[SamplingParams]:
    if isinstance(params, SamplingParams):
        return [params] * count
    if not isinstance(params, Sequence) or not all(isinstance(p, SamplingParams) for p in params):
        raise InputError(f"params must be a SamplingParams or a list of them, got {params!r:.80}")
    if len(params) != count:
        raise InputError(f"there are {count} prompts but {len(params)} SamplingParams")
    return list(params)
