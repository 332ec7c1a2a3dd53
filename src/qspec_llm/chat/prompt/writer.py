"""Turns a conversation into a prompt that holds all of it, with the caller's text kept as text."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from qspec_llm.chat.conversation import ConversationError, Json
from qspec_llm.chat.prompt.history import with_assistants_joined, with_results_in_order
from qspec_llm.chat.prompt.inputs import TemplateInputs
from qspec_llm.chat.prompt.layout import ALL_TEXT, SYSTEM_PLACES, PromptLayout
from qspec_llm.chat.prompt.probes import TemplateCapabilities
from qspec_llm.chat.prompt.schemas import with_whole_schemas
from qspec_llm.chat.prompt.template import TemplateRefusal
from qspec_llm.chat.prompt.tracing import TracedInputs
from qspec_llm.core.errors import InputError
from qspec_llm.text.control import ControlTokens, map_strings, new_mark
from qspec_llm.text.tokenizer import Tokenizer


class PromptWriter:
    def __init__(self, tokenizer: Tokenizer, capabilities: TemplateCapabilities) -> None:
        self._tokenizer, self._capabilities = tokenizer, capabilities

    def write(
        self,
        inputs: TemplateInputs,
        *,
        continued: bool,
        explained: bool,
        ending: Callable[[str], str],
        limit: int | None = None,
    ) -> tuple[str, list[int]]:
        """Returns the prompt's text and ids. If `continued`, it ends inside the final message.

        If `explained`, it says how to write a call, whatever the template says of that. `ending`
        is given the template's text, and returns what to add to it.
        """
        self._check_size(inputs, limit)
        # A template that never ends is found here, before each probe has waited for it in turn.
        with contextlib.suppress(TemplateRefusal):
            self._capabilities.render(inputs)
        inputs = self._fitted(inputs)
        control, marked = self._control, self._marked(inputs)
        layout = self._layout(marked, explained)
        text = self._render(marked, layout, continued)
        # A template that joins two texts, or takes a word out of one, can complete a token.
        if (cautious := self._marked(inputs, starts=True)) != marked:
            other = self._render(cautious, layout, continued)
            if control.count(other) < control.count(text):
                text = other
        text += ending(text)
        return control.unmarked(text), control.encode(text, limit)

    def _fitted(self, inputs: TemplateInputs) -> TemplateInputs:
        """Makes the changes that this template needs under any layout."""
        capabilities = self._capabilities
        documents = inputs.variables.get("documents")
        if documents and not capabilities.shows(documents):
            inputs = inputs.with_documents_as_text()
        messages = with_results_in_order(inputs.messages, replying=inputs.replying)
        roles = [message["role"] for message in messages]
        repeated = ("assistant", "assistant") in itertools.pairwise(roles)
        if repeated and not capabilities.parts_assistants:
            messages = with_assistants_joined(messages)
        if inputs.replying and roles[-1] not in ("user", "tool") and capabilities.needs_question:
            messages.append({"role": "user", "content": ""})
        return replace(inputs, messages=messages, tools=inputs.tools and self._shown(inputs.tools))

    def _shown(self, tools: list[Json]) -> list[Json]:
        fit, render = self._capabilities.form.fit_tool, self._capabilities.render_tools
        whole = with_whole_schemas(tools, lambda traced: render(list(map(fit, traced))))
        return list(map(fit, whole))

    def _check_size(self, inputs: TemplateInputs, limit: int | None) -> None:
        """Refuses too much text before any rendering, which copies it several times."""
        tokenizer, messages = self._tokenizer, inputs.messages
        tokenizer.check_length(sum(len(m["content"]) for m in messages), "messages")
        tokenizer.check_length(_characters(inputs.tools), "tools")
        tokenizer.check_length(_characters(inputs.variables), "chat_template_kwargs")
        # A template may leave out an assistant's reasoning, but nothing that the others said.
        said = "".join(m["content"] for m in messages if m["role"] != "assistant")
        tokenizer.check_bulk(said, limit, "messages")

    @cached_property
    def _reply_tags(self) -> tuple[str, ...]:
        """The model writes these tags itself, so an assistant's message may hold them."""
        if self._capabilities.has_channels:  # Its tags begin messages, and are inside none.
            return ()
        form = self._capabilities.tool_format
        return (*(self._capabilities.reasoning_tags or ()), *(form.tags if form else ()))

    @cached_property
    def _control(self) -> ControlTokens:
        tokenizer, shown = self._tokenizer, self._capabilities.plain_prompts
        if self._capabilities.has_channels:
            shown += "".join(self._capabilities.form.tags)
        # Some tokenizers do not call the marks of a turn special.
        marks = {
            token
            for token in tokenizer.added_tokens
            if token in shown and _is_tag(token) and token not in self._reply_tags
        }
        return ControlTokens(tokenizer, tokenizer.special_tokens | marks)

    def _marked(self, inputs: TemplateInputs, *, starts: bool = False) -> TemplateInputs:
        mark = partial(self._control.marked, starts=starts)

        def message(given: Json) -> Json:
            marked: Json = map_strings(given, mark)
            if given["role"] == "assistant":
                marked["content"] = mark(given["content"], allowed=self._reply_tags)
            return marked

        # A variable such as bos_token is there to hold a control token.
        variables: Mapping[str, Any] = {
            name: value if str(name).endswith("_token") else map_strings(value, mark)
            for name, value in inputs.variables.items()
        }
        messages = list(map(message, inputs.messages))
        return TemplateInputs(messages, map_strings(inputs.tools, mark), variables)

    def _layout(self, inputs: TemplateInputs, explained: bool) -> PromptLayout:
        """Finds the least changed layout under which the template shows every part.

        If any such layout also keeps the order and leaves the model's turn open, that one is taken.
        """
        traced, flawed, errors = TracedInputs(inputs), list[PromptLayout](), list[InputError]()
        for layout in self._layouts(inputs.involves_tools, explained):
            try:
                text = self._render(traced.inputs, layout, False)
            except TemplateRefusal as refusal:
                errors.append(refusal)
                continue
            if lost := traced.lost(text):
                errors.append(
                    ConversationError(f"the chat template leaves out {lost[0]}", "messages")
                )
            elif traced.is_in_order(text) and self._ends_well(inputs, text):
                return layout
            else:
                flawed.append(layout)
        if flawed:
            return flawed[0]
        # A fault in the layout that the template is known to take is the one to report.
        raise errors[1 if inputs.involves_tools and not explained else 0]

    def _layouts(self, involves_tools: bool, explained: bool) -> Iterator[PromptLayout]:
        """Yields them from the least changed to the most, and probes only as they are needed."""
        bases = [PromptLayout()]
        if involves_tools:
            if not explained:
                yield PromptLayout()
            usual = self._capabilities.layout
            usual = usual.with_explanation() if explained else usual
            text = replace(ALL_TEXT, explained=usual.explained)
            bases = [usual, replace(text, tools=usual.tools), text]
        changes = itertools.product(bases, SYSTEM_PLACES, (False, True))
        others = (replace(base, system=place, alternating=on) for base, place, on in changes)
        yield bases[0]
        yield from (layout for layout in dict.fromkeys(others) if layout != bases[0])

    def _ends_well(self, inputs: TemplateInputs, text: str) -> bool:
        # After a user's message every template opens the turn, so most prompts need no probe.
        if not inputs.replying or inputs.messages[-1]["role"] == "user":
            return True
        marks = self._capabilities.turn_marks
        return marks is None or marks.leave_open(text)

    def _render(self, inputs: TemplateInputs, layout: PromptLayout, continued: bool) -> str:
        # The format is probed for only if it will be used.
        if layout != PromptLayout():
            inputs = layout.arrange(inputs, self._capabilities.form)
        if not continued:
            return self._capabilities.render(inputs)
        # The space after the mark shows whether the template trims a message's end.
        (*earlier, final), end = inputs.messages, new_mark()
        final = final | {"content": f"{final['content']}{end} "}
        text = self._capabilities.render(replace(inputs, messages=[*earlier, final]))
        text, found, rest = text.rpartition(end)
        if not found:
            message = "the chat template leaves out the final message, so it cannot be continued"
            raise ConversationError(message, "continue_final_message")
        return text if rest.startswith(" ") else text.rstrip()


def _characters(value: object) -> int:
    if isinstance(value, Mapping):
        return _characters(list(value.items()))
    if isinstance(value, list | tuple):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


def _is_tag(token: str) -> bool:
    """Tells a tag from a word or a run of spaces that was added to the vocabulary."""
    return token[0] + token[-1] in ("<>", "[]")
