"""Turns each verb of `LLM` and `AsyncLLM` into engine requests, and their results into its own."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar

from qspec_llm.api import requests
from qspec_llm.api.arguments import EngineArgs
from qspec_llm.api.choices import Choices
from qspec_llm.api.engines import check_generates
from qspec_llm.api.prepare import EngineRequest, Preparer
from qspec_llm.api.replies import StreamedReply, fill_parsed, fill_reply
from qspec_llm.api.tokens import TokenizerView, TokenTexts
from qspec_llm.chat.conversation import Conversation, Tool
from qspec_llm.chat.prompt.template import read_template
from qspec_llm.chat.turns import Turn
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import InputError, ModelError, QSpecError
from qspec_llm.core.ops import Embed
from qspec_llm.core.params import PoolingParams, SamplingParams, StructuredOutputsParams
from qspec_llm.core.pooling import Pooling, pooling_of
from qspec_llm.core.results import EmbeddingOutput, EmbeddingRequestOutput, Piece, RequestOutput
from qspec_llm.engine.embedding import Embedder
from qspec_llm.engine.loop import Engine
from qspec_llm.text.tokenizer import Tokenizer

Result = TypeVar("Result")
Params = SamplingParams | Sequence[SamplingParams] | None


class ChatOptions(TypedDict, total=False):
    """The keywords that shape a conversation's prompt."""

    tools: Sequence[Tool] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    documents: Sequence[str | Mapping[str, Any]] | None
    reasoning_effort: str | None
    chat_template: str | os.PathLike[str] | None
    """Jinja text, or a Path to it, in place of the model's own."""
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool


@dataclass(frozen=True)
class BatchCall(Generic[Result]):
    requests: list[EngineRequest]
    finish: Callable[[list[RequestOutput]], list[Result]]

    @property
    def sequences(self) -> int:
        return sum(request.params.n for request in self.requests)


class StreamCall(NamedTuple):
    request: EngineRequest
    finish: Callable[[Piece], Piece]


class CallBuilder:
    """Any thread may use it. Bad input is refused here, before the engine has any of a call."""

    def __init__(self, arguments: EngineArgs, assets: ModelAssets, engine: Engine) -> None:
        self._name, self._config, self._runner = assets.name, assets.config, arguments.runner
        self._engine, self.preparer = engine, Preparer(engine)
        self._tokenizer, self._seeds = self.preparer.tokenizer, requests.Seeds(arguments.seed)

    def generate(
        self, prompts: object, params: Params, sampling_params: Params
    ) -> BatchCall[RequestOutput]:
        listed = requests.prompt_list(prompts)
        chosen = self._params_list(params, sampling_params, len(listed))

        def finish(results: list[RequestOutput]) -> list[RequestOutput]:
            for result, prompt, asked in zip(results, listed, chosen, strict=True):
                result.prompt = prompt if isinstance(prompt, str) else None
                self._fill_token_texts(result)
                fill_parsed(result, asked)
            return results

        return BatchCall(self._requests(map(self.preparer.encode, listed), chosen), finish)

    def chat(
        self, messages: Any, params: Params, sampling_params: Params, options: ChatOptions
    ) -> BatchCall[RequestOutput]:
        conversations = messages if requests.are_several(messages) else [messages]
        chosen = self._params_list(params, sampling_params, len(conversations))
        turns = self._turns(conversations, [each.structured_outputs for each in chosen], options)

        def finish(results: list[RequestOutput]) -> list[RequestOutput]:
            for result, turn, asked in zip(results, turns, chosen, strict=True):
                result.prompt = self._tokenizer.decode(turn.prompt, skip_special_tokens=False)
                self._fill_token_texts(result)
                fill_reply(result, turn)
                fill_parsed(result, asked)
            return results

        return BatchCall(self._requests(turns, chosen), finish)

    def stream(
        self, given: object, params: Params, sampling_params: Params, options: ChatOptions
    ) -> StreamCall:
        chosen = self._params_list(params, sampling_params, 1)
        (prompt,) = self._prompts_or_turns([given], chosen[0].structured_outputs, options)
        (request,) = self._requests([prompt], chosen)
        reply = StreamedReply(prompt, request.params.n) if isinstance(prompt, Turn) else None
        texts = self._token_texts

        def finish(delta: Piece) -> Piece:
            texts.fill(delta.logprobs)
            if reply is not None:
                reply.fill(delta)
            return delta

        return StreamCall(request, finish)

    def embed(
        self,
        prompts: object,
        dimensions: int | None,
        prompt_name: str | None,
        pooling_params: PoolingParams | None,
    ) -> BatchCall[EmbeddingRequestOutput]:
        if pooling_params is not None:
            if not isinstance(pooling_params, PoolingParams) or dimensions is not None:
                raise InputError("pooling_params must be a PoolingParams, in place of dimensions")
            dimensions = pooling_params.dimensions
        params = self._embedder.params(dimensions, prompt_name)
        encoded = (self._embedder.encode(p, prompt_name) for p in requests.prompt_list(prompts))
        prepared = self.preparer.requests((ids, params) for ids in encoded)
        return BatchCall(prepared, lambda results: list(map(_as_embedding, results)))

    def choose(
        self, given: object, texts: object, options: ChatOptions
    ) -> BatchCall[dict[str, float]]:
        check_generates(self._name, self._config)
        if options.get("reasoning_effort") not in (None, "none"):
            raise InputError(
                "choose scores a reply's first tokens, so it takes no reasoning_effort"
            )
        choices = Choices(self.preparer, texts)
        form = StructuredOutputsParams(choice=list(choices.token_ids))  # It turns reasoning off.
        prompts = self._prompts_or_turns(requests.prompts_or_conversations(given), form, options)
        if any(isinstance(p, Turn) and p.thinking and p.thinking.delays_answer for p in prompts):
            raise InputError(
                "choose scores a reply's first tokens, and here the model would first reason or "
                "address a tool; ask without reasoning and tools"
            )
        prepared = [choices.request(p.prompt if isinstance(p, Turn) else p) for p in prompts]
        return BatchCall(prepared, lambda results: list(map(choices.probabilities, results)))

    def default_params(self) -> SamplingParams:
        return SamplingParams(**self._engine.options.sampling_defaults(self._tokenizer.assets))

    @cached_property
    def tokenizer_view(self) -> TokenizerView:
        # With no max_model_len, so that it can count the tokens of a text that is too long.
        return TokenizerView(Tokenizer(self._tokenizer.assets), self._engine.max_model_len)

    def close(self) -> None:
        """Ends the templates' processes, and lets go of all that a traceback would keep alive."""
        for name in ("preparer", "tokenizer_view", "_embedder"):
            if name in vars(self):
                getattr(self, name).close()
        vars(self).clear()

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self._pooling(), self._tokenizer)

    @cached_property
    def _token_texts(self) -> TokenTexts:
        return TokenTexts(self._tokenizer)

    def _fill_token_texts(self, result: RequestOutput) -> None:
        self._token_texts.fill(result.prompt_logprobs)
        for output in result.outputs:
            self._token_texts.fill(output.logprobs)

    def _prompts_or_turns(
        self, listed: list[Any], form: StructuredOutputsParams | None, options: ChatOptions
    ) -> list[list[int] | Turn]:
        if all(map(requests.is_conversation, listed)):
            return [*self._turns(listed, [form] * len(listed), options)]
        _check_names(options)
        shaping = options.keys() - {"parallel_tool_calls", "chat_template_kwargs"}
        if any(map(options.get, shaping)):
            raise InputError("the options of a conversation need messages, not a plain prompt")
        return [self.preparer.encode(requests.plain_prompt(prompt)) for prompt in listed]

    def _turns(
        self,
        conversations: Iterable[Any],
        forms: Iterable[StructuredOutputsParams | None],
        options: ChatOptions,
    ) -> list[Turn]:
        _check_names(options)
        fields: dict[str, Any] = dict(options)
        fields["variables"] = fields.pop("chat_template_kwargs", None) or {}
        template = fields.pop("chat_template", None)
        if isinstance(template, os.PathLike):
            template = read_template(Path(template))
        if not isinstance(template, str | None):
            raise InputError(f"chat_template must be Jinja text or a Path, got {template!r:.80}")
        chat = self.preparer.chat(template)
        return [
            chat.turn(Conversation(messages, structured_outputs=form, **fields))
            for messages, form in zip(conversations, forms, strict=True)
        ]

    def _pooling(self) -> Pooling:
        if (pooling := pooling_of(self._config)) is not None:
            return pooling
        if self._runner != "pooling":
            raise ModelError(
                f"{self._name} is no embedding model: it has no modules.json of "
                'sentence-transformers. With runner="pooling", its last token is used'
            )
        program = self._engine.backend.program
        embed = next(op for op in program.ops if isinstance(op, Embed))
        return Pooling(width=program.widths[embed.target])

    def _params_list(self, params: Params, other_name: Params, count: int) -> list[SamplingParams]:
        check_generates(self._name, self._config)
        given = requests.either(params, other_name)
        return requests.params_list(self.default_params() if given is None else given, count)

    def _requests(
        self, prompts: Iterable[list[int] | Turn], chosen: list[SamplingParams]
    ) -> list[EngineRequest]:
        prepared = self.preparer.requests(zip(prompts, chosen, strict=True))
        return [each._replace(params=self._seeds.seeded(each.params)) for each in prepared]


def _check_names(options: ChatOptions) -> None:
    if unknown := sorted(options.keys() - ChatOptions.__optional_keys__):
        known = ", ".join(ChatOptions.__annotations__)
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}; a conversation takes {known}")


def _as_embedding(result: RequestOutput) -> EmbeddingRequestOutput:
    if result.embedding is None:
        raise QSpecError(result.error)
    output = EmbeddingOutput(result.embedding)
    return EmbeddingRequestOutput(
        result.request_id, result.prompt_token_ids, output, result.num_cached_tokens
    )
