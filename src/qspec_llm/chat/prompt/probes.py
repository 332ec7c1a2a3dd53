"""What a template can do, learned by rendering small conversations through it."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from qspec_llm.chat.conversation import EFFORTS, REASONING_FIELDS, Json, function_of
from qspec_llm.chat.formats import detect_format, harmony
from qspec_llm.chat.formats.base import ToolFormat
from qspec_llm.chat.formats.generic import GenericFormat
from qspec_llm.chat.prompt.inputs import TemplateInputs
from qspec_llm.chat.prompt.layout import PromptLayout
from qspec_llm.chat.prompt.template import ChatTemplate, Message, TemplateRefusal, TemplateRunaway
from qspec_llm.chat.prompt.tracing import TracedInputs
from qspec_llm.chat.reply.channels import ANALYSIS_TAGS
from qspec_llm.chat.reply.reasoning import ANSWER_TAGS, TAGS
from qspec_llm.text.grammar.schema import json_text

SWITCHES = ("enable_thinking", "thinking")
"""Templates turn reasoning on and off by one of these variables."""
MADE_UP = "bystander"
"""No template knows this as a role or as a level of effort."""
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Is it raining?"}
ANSWER = {"role": "assistant", "content": "It is."}
THOUGHT = "The sky is grey."
TOOL = {
    "type": "function",
    "function": {
        "name": "look",
        "description": "Looks outside.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Where."}},
            "required": ["city"],
        },
    },
}


def exchange(calls: int = 1, words: str = "", prefix: str = "call") -> list[Json]:
    """Returns a question, the calls that it leads to, and their results."""
    ids = [f"{prefix}{number:05d}" for number in range(calls)]  # Mistral takes nine characters.
    function = {"name": "look", "arguments": {"city": "Oslo"}}
    made = [{"id": id, "type": "function", "function": function} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": "Rain."} for id in ids]
    return [QUESTION, {"role": "assistant", "content": words, "tool_calls": made}, *results]


def _in_parts(messages: Iterable[Message]) -> list[Message]:
    return [
        {**m, "content": [{"type": "text", "text": m["content"]}]}
        if isinstance(m.get("content"), str)
        else m
        for m in messages
    ]


class TurnMarks(NamedTuple):
    """A template writes these texts around an assistant's turn."""

    start: str
    end: str

    def leave_open(self, prompt: str) -> bool:
        """Says whether the prompt ends where the model is to speak."""
        rest = prompt.rpartition(self.end)[2]
        return self.start in rest and bool(rest.strip())


class TemplateCapabilities:
    """Each capability is probed for when it is first needed."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def render(self, inputs: TemplateInputs) -> str:
        tools = {"tools": inputs.tools} if inputs.tools else {}
        needed = _unusual_variables(inputs.tools) if self._fails_plainly else {}
        messages = _in_parts(inputs.messages) if self._reads_only_parts else inputs.messages
        text = self._template.render(messages, {**needed, **inputs.variables, **tools})
        return inputs.splices.apply(text) if inputs.splices else text

    def render_tools(self, tools: list[Json]) -> str:
        return self._try(TemplateInputs([QUESTION], tools, {}))

    @cached_property
    def _reads_only_parts(self) -> bool:
        """Says whether content must be a list of parts, as in LLaVA's template."""
        try:
            if QUESTION["content"] in self._template.render([QUESTION], None):
                return False
            shown = self._template.render(_in_parts([QUESTION]), None)
        except TemplateRefusal:
            return False
        # A template that takes the list for text prints it as Python does.
        return QUESTION["content"] in shown and repr(QUESTION["content"]) not in shown

    @cached_property
    def _fails_plainly(self) -> bool:
        try:
            self._template.render([QUESTION], None)
        except TemplateRefusal:
            return True
        return False

    @cached_property
    def plain_prompts(self) -> str:
        """These prompts show the tokens that begin and end a turn."""
        turns = [QUESTION, ANSWER, QUESTION]
        return self._show(turns) + self._show([SYSTEM, *turns])

    @cached_property
    def has_channels(self) -> bool:
        """Says whether the model writes harmony, which governs its reasoning and its calls."""
        return harmony.HarmonyFormat().is_shown_in(self.plain_prompts)

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """The format is None if the model writes calls in no way that we can read."""
        if self.has_channels:
            return harmony.HarmonyFormat()
        # One that fails on calls may still name its format beside the tools.
        probes = [TemplateInputs(messages, [TOOL], {}) for messages in (exchange(), [QUESTION])]
        layouts = (
            PromptLayout(),
            PromptLayout(tools="json_field", calls="field_alone", json_arguments=True),
        )
        shown = [
            self._try(layout.arrange(p, GenericFormat())) for layout in layouts for p in probes
        ]
        return detect_format("".join(shown)) or detect_format(self._comments)

    @cached_property
    def reasoning_tags(self) -> tuple[str, str] | None:
        if self.has_channels:
            return ANALYSIS_TAGS
        reasoned = ANSWER | dict.fromkeys(REASONING_FIELDS, THOUGHT)
        shown = [self._show([QUESTION, reasoned], add_generation_prompt=False), self._comments]
        shown.append(self._show([QUESTION]))
        for on in (True, False):
            shown.append(self._show([QUESTION], enable_thinking=on, thinking=on))
        for opening, closing in TAGS:
            if any(opening in text or closing in text for text in shown):
                return opening, closing
        for opening, closing in TAGS:  # Some show no tag, but take reasoning out of past turns.
            past = ANSWER | {"content": f"{opening}{THOUGHT}{closing}{ANSWER['content']}"}
            text = self._show([QUESTION, past, QUESTION, ANSWER, QUESTION])
            if ANSWER["content"] in text and THOUGHT not in text:
                return opening, closing
        return None

    @cached_property
    def answer_tags(self) -> tuple[str, str] | None:
        shown = self._show([QUESTION], enable_thinking=True, thinking=True)
        return ANSWER_TAGS if ANSWER_TAGS[0] in shown else None

    def shows(self, documents: list[Any]) -> bool:
        traced = TracedInputs(TemplateInputs([QUESTION], [], {"documents": documents}))
        return not traced.lost(self._try(traced.inputs))

    @cached_property
    def turn_marks(self) -> TurnMarks | None:
        """The marks are None if they do not tell where this template's own prompts end."""
        asked, unasked, answered, followed = (
            self._show(messages, add_generation_prompt=ask)
            for messages, ask in [
                ([QUESTION], True),
                ([QUESTION], False),
                ([QUESTION, ANSWER], False),
                ([QUESTION, ANSWER, QUESTION], False),
            ]
        )
        start = asked.removeprefix(_shared_start(asked, unasked))
        for tag in self.reasoning_tags or ():
            start = start.partition(tag)[0]
        end = _shared_start(
            *(text.partition(ANSWER["content"])[2] for text in (answered, followed))
        )
        marks, called = TurnMarks(start.strip(), end.strip()), self._show(exchange())
        usable = marks.end and all(marks.leave_open(text) for text in (asked, called or asked))
        return marks if usable else None

    @cached_property
    def needs_question(self) -> bool:
        """Says whether only a user's message or a result opens the model's turn, as in Mistral."""
        after_question = self._show([QUESTION]).rpartition(QUESTION["content"])[2]
        asked, unasked = (
            self._show([QUESTION, ANSWER], add_generation_prompt=ask) for ask in (True, False)
        )
        adds_nothing = asked == unasked or asked.endswith(ANSWER["content"])
        return adds_nothing and not asked.rstrip().endswith(after_question.strip())

    @cached_property
    def parts_assistants(self) -> bool:
        """Gemma 4's template does not: it ends one message's turn, and opens none for the next."""
        shown = self._show([QUESTION, ANSWER, ANSWER | {"content": THOUGHT}, QUESTION])
        between, found, _ = shown.partition(ANSWER["content"])[2].partition(THOUGHT)
        marks = self.turn_marks
        return not (found and marks and marks.end in between and marks.start not in between)

    @cached_property
    def knows_developer(self) -> bool:
        """A template knows the role if, in every place, it treats it unlike a made-up one."""

        def is_known(*before: Json) -> bool:
            known, unknown = (
                self._show([*before, SYSTEM | {"role": role}, QUESTION])
                for role in ("developer", MADE_UP)
            )
            renamed = unknown.lower().replace(MADE_UP, "developer")
            return SYSTEM["content"] in known and known.lower() != renamed

        return is_known() and is_known(QUESTION, ANSWER)

    @cached_property
    def thinking_switches(self) -> list[str]:
        """Lists the variables that turn reasoning on and off."""
        return [
            name
            for name in SWITCHES
            if len({self._show([QUESTION], **v) for v in ({}, {name: True}, {name: False})}) > 1
        ]

    @cached_property
    def reads_effort(self) -> bool:
        unset = self._show([QUESTION], **dict.fromkeys(SWITCHES, True))
        return any(text != unset for text in self._by_effort.values())

    @property
    def takes_effort(self) -> bool:
        """A model that has no levels reasons at any but "none"."""
        return bool(self.reads_effort or self.reasoning_tags or self.thinking_switches)

    @property
    def efforts_taken(self) -> list[str]:
        """Lists the levels that the model may know, at which the template raises no error."""
        levels = harmony.EFFORTS if self.has_channels else EFFORTS
        return [level for level in levels if self._by_effort[level]]

    @property
    def efforts_known(self) -> list[str]:
        """Lists the levels that the template takes, and treats unlike a made-up one."""
        shown = self._by_effort
        return [level for level in self.efforts_taken if shown[level] != shown[MADE_UP]]

    @cached_property
    def _by_effort(self) -> dict[str, str]:
        on = dict.fromkeys(SWITCHES, True)
        return {e: self._show([QUESTION], **on, reasoning_effort=e) for e in (*EFFORTS, MADE_UP)}

    @cached_property
    def layout(self) -> PromptLayout:
        """Finds the least change that lets tools, calls and results through, a part at a time."""
        layout = PromptLayout()
        places: list[Json] = [{"tools": p} for p in ("variable", "field", "json_field", "text")]
        layout = self._first(layout, [QUESTION], [*places, {"tools": "text", "system": "nowhere"}])
        if layout.tools == "text" and not self.tool_format:
            return layout.with_explanation()
        forms: list[Json] = [
            {"calls": calls, "json_arguments": as_json, "results": results}
            for calls in ("field", "field_alone", "text")
            for results in ("tool", "user")
            for as_json in (False, True)
        ]
        layout = self._first(layout, exchange(), forms)
        foreign = exchange(prefix="another_servers_call_")
        layout = self._first(layout, foreign, [{"short_ids": short} for short in (False, True)])
        placements = ("together", "apart", "text")
        layout = self._first(layout, exchange(2), [{"several_calls": p} for p in placements])
        said = [*exchange(words="I will look."), ANSWER, QUESTION]
        ways = ("together", "spliced", "apart", "text")
        return self._first(layout, said, [{"content_and_calls": way} for way in ways])

    @cached_property
    def _comments(self) -> str:
        """An author can name tags in comments that the template itself never writes."""
        after_openings = self._template.source.split("{#")[1:]
        return " ".join(text.partition("#}")[0] for text in after_openings)

    def _first(
        self, layout: PromptLayout, messages: list[Json], changes: Iterable[Json]
    ) -> PromptLayout:
        """Applies the first of these changes that shows all parts in order, if there is one."""
        traced = TracedInputs(TemplateInputs(messages, [TOOL], {}))
        for change in changes:
            changed = replace(layout, **change)
            text = self._try(changed.arrange(traced.inputs, self.form))
            if not traced.lost(text) and traced.is_in_order(text):
                return changed
        return layout

    @property
    def form(self) -> ToolFormat:
        """Returns the format in which the model is to write calls."""
        return self.tool_format or GenericFormat()

    def _show(self, messages: list[Any], **variables: Any) -> str:
        # A clock that ticked between two probes would pass for a difference.
        return self._try(TemplateInputs(messages, [], {"strftime_now": str, **variables}))

    def _try(self, inputs: TemplateInputs) -> str:
        try:
            return self.render(inputs)
        except (TemplateRefusal, TemplateRunaway):
            return ""


def _shared_start(*texts: str) -> str:
    return commonprefix(texts)  # noqa: RUF071 (These are no paths.)


def _unusual_variables(tools: list[Json]) -> Json:
    """Hermes's tool template needs a list even if it is empty, and FireFunction's the other two."""
    functions = json_text(list(map(function_of, tools)))
    return {"tools": tools, "functions": functions, "datetime": date.today().isoformat()}
