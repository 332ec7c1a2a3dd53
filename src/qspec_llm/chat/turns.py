"""The one way from a conversation to a prompt, and from the reply to its parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qspec_llm.chat.conversation import (
    Conversation,
    ConversationError,
    function_of,
    plain_messages,
    plain_tools,
)
from qspec_llm.chat.layout import Material
from qspec_llm.chat.probes import Abilities
from qspec_llm.chat.prompt import PromptWriter
from qspec_llm.chat.reasoning import Thinking
from qspec_llm.chat.reply import Calling, ReplyParams, ReplyReader, reply_form
from qspec_llm.chat.template import ChatTemplate, Message
from qspec_llm.core.errors import InputError
from qspec_llm.core.params import SamplingParams
from qspec_llm.text.grammar import Grammars
from qspec_llm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Turn:
    """A prompt, and what is known of the reply to it."""

    prompt: list[int]
    thinking: Thinking | None
    calling: Calling | None
    special_tags: bool
    """The reply is read by tags that are special tokens, so its text must keep those."""

    def params(self, asked: SamplingParams, grammars: Grammars) -> ReplyParams:
        """What the engine is to run, where `asked` speaks only of the reply's content."""
        form = reply_form(grammars, asked.structured_outputs, self.calling, self.thinking)
        changes: dict[str, Any] = {
            "structured_outputs": form,
            "skip_special_tokens": asked.skip_special_tokens and not self.special_tags,
            "thinking": self.thinking,
        }
        return ReplyParams(**vars(asked) | changes)

    def reader(self) -> ReplyReader:
        """One for each choice."""
        return ReplyReader(self.thinking, self.calling)


class Chat:
    """How one model converses. Keep it, since it learns its template as it is used.

    Safe to use from several threads. `template` is Jinja to use in place of the model's own.
    """

    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._source = tokenizer.assets.chat_template if template is None else template

    def encode(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """The prompt alone. The options are the other fields of `Conversation`."""
        return self.turn(Conversation(messages, **options)).prompt

    def turn(self, conversation: Conversation, limit: int | None = None) -> Turn:
        """A prompt of far more than `limit` tokens, by default max_model_len, is refused."""
        try:
            material = self._material(conversation)
            calling = self._calling(conversation)
            text, prompt = self._writer.write(material, conversation.continue_final_message, limit)
        except RecursionError:
            raise ConversationError("the conversation nests too deeply", "messages") from None
        thinking, final = None, material.messages[-1]
        if tags := self._abilities.reasoning_tags:
            thinking = Thinking.after(tags, text)
            if conversation.continue_final_message and final["content"].strip():
                thinking = Thinking.within(tags, final["content"])
        read = [calling.form.opening] if calling else []
        read += [thinking.closing] if thinking else []
        return Turn(prompt, thinking, calling, not self._tokenizer.special_tokens.isdisjoint(read))

    @cached_property
    def _abilities(self) -> Abilities:
        if self._source is None:
            raise InputError("this model has no chat template; give it a plain prompt instead")
        return Abilities(ChatTemplate(self._source, self._tokenizer.assets.special_tokens))

    @cached_property
    def _writer(self) -> PromptWriter:
        return PromptWriter(self._tokenizer, self._abilities)

    def _material(self, conversation: Conversation) -> Material:
        messages, variables = plain_messages(conversation.messages), dict(conversation.variables)
        for message in messages:
            if message["role"] == "developer" and not self._abilities.knows_developer:
                message["role"] = "system"
        if conversation.reasoning_effort:
            variables = self._effort(conversation.reasoning_effort) | variables
        if conversation.add_generation_prompt is not None:
            variables["add_generation_prompt"] = conversation.add_generation_prompt
        if conversation.continue_final_message:
            if "tool_calls" in messages[-1]:
                cause = "the final message has tool calls, so it cannot be continued"
                raise ConversationError(cause, "continue_final_message")
            variables["add_generation_prompt"] = False
        return Material(messages, plain_tools(conversation.tools), variables)

    def _effort(self, effort: str) -> dict[str, Any]:
        abilities = self._abilities
        if abilities.reads_effort:
            return {"reasoning_effort": effort}
        if effort == "none" and (abilities.can_switch_thinking or not abilities.reasoning_tags):
            return {"enable_thinking": False}
        message = f"this model's chat template has no reasoning_effort {effort!r:.40}"
        raise ConversationError(message, "reasoning_effort", unsupported=True)

    def _calling(self, conversation: Conversation) -> Calling | None:
        functions = [function_of(tool) for tool in conversation.tools or ()]
        choice = conversation.tool_choice
        required = choice not in (None, "auto", "none")
        if choice == "none" or not (functions or required):
            return None
        if isinstance(choice, Mapping):
            functions = [f for f in functions if f["name"] == function_of(choice)["name"]]
        if not functions:
            message = "tool_choice asks for a tool that is not in tools"
            raise ConversationError(message, "tool_choice")
        if choice == "auto" and self._abilities.tool_format is None:
            raise ConversationError(
                "this model's chat template has no tool format that is supported (Hermes, Llama 3 "
                'or Mistral), so tool_choice must be "required", "none" or a named function',
                "tool_choice",
            )
        parallel = conversation.parallel_tool_calls and not isinstance(choice, Mapping)
        return Calling(self._abilities.form, functions, required, parallel)
