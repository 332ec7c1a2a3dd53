"""The one way from a conversation to a prompt, and from the reply to its parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from qspec_llm.chat.conversation import (
    EFFORTS,
    Conversation,
    ConversationError,
    Json,
    plain_documents,
    plain_messages,
)
from qspec_llm.chat.formats import harmony
from qspec_llm.chat.formats.base import ToolCalling
from qspec_llm.chat.functions import Function, read_choice, read_tools
from qspec_llm.chat.prompt.effort import ReasoningChoice, choose_reasoning
from qspec_llm.chat.prompt.inputs import TemplateInputs
from qspec_llm.chat.prompt.probes import TemplateCapabilities
from qspec_llm.chat.prompt.schemas import answer_instruction
from qspec_llm.chat.prompt.template import ChatTemplate, Message
from qspec_llm.chat.prompt.writer import PromptWriter
from qspec_llm.chat.reply.channels import Channels
from qspec_llm.chat.reply.grammar import reply_grammar
from qspec_llm.chat.reply.params import ReplyParams
from qspec_llm.chat.reply.reader import ReplyReader
from qspec_llm.chat.reply.reasoning import ReasoningFormat
from qspec_llm.core.errors import InputError
from qspec_llm.core.params import SamplingParams
from qspec_llm.text.grammar.matcher import Grammars
from qspec_llm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Turn:
    """A prompt, and what is known of the reply to it."""

    prompt: list[int]
    thinking: ReasoningFormat | None
    calling: ToolCalling | None
    special_tags: bool
    """The reply is read by tags that are special tokens, so its text must keep those."""
    end_tokens: tuple[int, ...] = ()
    """These tokens end the reply, as the model's usual end tokens do."""
    continues_turn: bool = False
    """The last message is a tool's result."""

    def params(self, asked: SamplingParams, grammars: Grammars) -> ReplyParams:
        """Returns what the engine is to run, where `asked` speaks only of the reply's content."""
        calling, budget = self.calling, self.thinking.budget(asked) if self.thinking else None
        endless = asked.ignore_eos or asked.min_tokens  # These rule a grammar out.
        if calling and endless:
            calling = replace(calling, guided=False)
        budgeted = budget is not None and not endless
        form = reply_grammar(grammars, asked.structured_outputs, calling, self.thinking, budgeted)
        ends = () if asked.ignore_eos else self.end_tokens
        changes: dict[str, Any] = {
            "structured_outputs": form,
            "skip_special_tokens": asked.skip_special_tokens and not self.special_tags,
            "stop_token_ids": (*(asked.stop_token_ids or ()), *ends),
            "thinking": self.thinking,
            "calling": calling if asked.stop or budget is not None else None,
            "thinking_token_budget": budget,
            "continues_turn": self.continues_turn,
        }
        return ReplyParams(**vars(asked) | changes)

    def reader(self) -> ReplyReader:
        """Returns a new reader. Each choice needs its own."""
        return ReplyReader(self.thinking, self.calling)


class Chat:
    """How one model converses. Keep it, since it learns its template as it is used.

    Several threads may use it at once. `template` is Jinja to use in place of the model's own.
    `reasoning_effort` is for conversations that give none, if the model can reason.
    """

    def __init__(
        self, tokenizer: Tokenizer, template: str | None = None, reasoning_effort: str | None = None
    ) -> None:
        if reasoning_effort not in (None, *EFFORTS):
            levels = ", ".join(EFFORTS)
            raise InputError(
                f"reasoning_effort must be one of {levels}, got {reasoning_effort!r:.40}"
            )
        self._tokenizer, self._default_effort = tokenizer, reasoning_effort
        self._source = tokenizer.assets.chat_template if template is None else template

    def close(self) -> None:
        """Ends the template's process, if it was ever started."""
        if "_template" in vars(self):
            self._template.close()

    def encode(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """Returns the prompt alone. The options are the other fields of `Conversation`."""
        return self.turn(Conversation(messages, **options)).prompt

    def turn(self, conversation: Conversation, limit: int | None = None) -> Turn:
        """A prompt of far more than `limit` tokens, by default max_model_len, is refused."""
        try:
            tools, functions = read_tools(conversation.tools)
            reasoning = choose_reasoning(self._capabilities, conversation, self._default_effort)
            inputs = self._inputs(conversation, tools, reasoning.variables)
            calling = self._calling(conversation, functions)
            unknown_format = bool(tools) and self._capabilities.tool_format is None
            closing = partial(self._closing, reasoning, calling is not None)
            text, prompt = self._writer.write(
                inputs,
                continued=conversation.continue_final_message,
                explained=unknown_format and conversation.tool_choice is not None,
                ending=closing if inputs.replying else lambda _: "",
                limit=limit,
            )
        except RecursionError:
            raise ConversationError("the conversation nests too deeply", "messages") from None
        said = inputs.messages[-1]["content"] if conversation.continue_final_message else ""
        tokenizer, has_channels = self._tokenizer, self._capabilities.has_channels
        thinking = self._thinking(text, said)
        if has_channels:
            thinking = Channels.of(text, conversation.continue_final_message)
        only_answers = reasoning.off and thinking and not thinking.delays_answer
        if only_answers and conversation.is_choice and not (has_channels and calling):
            thinking = None  # The grammar then allows nothing but a choice.
        ends = [calling.form.results_token] if calling else []
        ends += [harmony.CALL, harmony.RETURN] if has_channels else []
        read = [*calling.form.tags] if calling else []
        read += [thinking.closing] if thinking else []
        end_ids = (tokenizer.added_tokens[end] for end in ends if end in tokenizer.added_tokens)
        return Turn(
            prompt,
            thinking,
            calling,
            special_tags=not tokenizer.special_tokens.isdisjoint(read),
            end_tokens=tuple(end for end in end_ids if end not in tokenizer.eos_token_ids),
            continues_turn=inputs.messages[-1]["role"] == "tool",
        )

    @property
    def reasons(self) -> bool:
        """Whether the model can reason before it answers."""
        return self._capabilities.reasoning_tags is not None

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._source is None:
            raise InputError("this model has no chat template; give it a plain prompt instead")
        return ChatTemplate(self._source, self._tokenizer.assets.special_tokens)

    @cached_property
    def _capabilities(self) -> TemplateCapabilities:
        return TemplateCapabilities(self._template)

    @cached_property
    def _writer(self) -> PromptWriter:
        return PromptWriter(self._tokenizer, self._capabilities)

    def _inputs(
        self, conversation: Conversation, tools: list[Json], variables: Json
    ) -> TemplateInputs:
        messages = plain_messages(conversation.messages)
        for message in messages:
            if message["role"] == "developer" and not self._capabilities.knows_developer:
                message["role"] = "system"
        if documents := conversation.documents or variables.get("documents"):
            variables["documents"] = plain_documents(documents)
        if conversation.add_generation_prompt is not None:
            variables["add_generation_prompt"] = conversation.add_generation_prompt
        if conversation.continue_final_message:
            if "tool_calls" in messages[-1]:
                cause = "the final message has tool calls, so it cannot be continued"
                raise ConversationError(cause, "continue_final_message")
            variables["add_generation_prompt"] = False
        inputs, answer = TemplateInputs(messages, tools, variables), conversation.structured_outputs
        instruction = answer_instruction(answer.json) if answer else None
        return inputs.with_system_text(instruction) if instruction else inputs

    def _closing(self, reasoning: ReasoningChoice, may_call: bool, prompt: str) -> str:
        """Returns what to add to a prompt so that a model which is not to reason does not."""
        if reasoning.off and self._capabilities.has_channels:
            return Channels.of(prompt).skipping(may_call)
        if not reasoning.off or not (thinking := self._thinking(prompt, "")):
            return ""
        if thinking.opened:
            return f"\n{thinking.closing}\n\n"
        return f"{thinking.opening}\n\n{thinking.closing}\n\n" if reasoning.preempted else ""

    def _thinking(self, prompt: str, said: str) -> ReasoningFormat | None:
        """`said` is the part of the reply that the prompt already holds."""
        if not (tags := self._capabilities.reasoning_tags):
            return None
        thinking = (
            ReasoningFormat.within(tags, said)
            if said.strip()
            else ReasoningFormat.after(tags, prompt)
        )
        return thinking and replace(thinking, wrapper=self._capabilities.answer_tags)

    def _calling(self, conversation: Conversation, offered: list[Function]) -> ToolCalling | None:
        choice = read_choice(conversation.tool_choice, offered)
        if not choice.functions:
            return None
        return ToolCalling(
            self._capabilities.form,
            choice.functions,
            choice.required,
            parallel=conversation.parallel_tool_calls and not choice.single,
            narrowed=len(choice.functions) < len(offered),
            guided=self._capabilities.tool_format is None,
        )
