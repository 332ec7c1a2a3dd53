"""The grammar of a whole reply: any reasoning, then text, a structured answer, or calls."""

from qspec_llm.chat.conversation import Json
from qspec_llm.chat.formats import harmony
from qspec_llm.chat.formats.base import ToolCalling
from qspec_llm.chat.formats.json_calls import UNTAGGED_START
from qspec_llm.chat.functions import Function
from qspec_llm.chat.reply.channels import Channels
from qspec_llm.chat.reply.reasoning import ReasoningFormat
from qspec_llm.core.errors import InputError
from qspec_llm.core.params import StructuredOutputsParams
from qspec_llm.text.grammar.callers import checked_lark
from qspec_llm.text.grammar.lark import ANY_TEXT, literal, regex
from qspec_llm.text.grammar.matcher import Grammars, OwnGrammar, answer_rule, json_rule
from qspec_llm.text.grammar.schema import APPLICATORS, json_text

BLANKS = r"/\s*/"


def reply_grammar(
    grammars: Grammars,
    answer: StructuredOutputsParams | None,
    calling: ToolCalling | None,
    thinking: ReasoningFormat | None,
    budgeted: bool = False,
) -> StructuredOutputsParams | None:
    """If `budgeted`, reasoning that its budget has closed must not begin again."""
    held = (calling and (calling.enforced or calling.guided)) or (
        budgeted and thinking and thinking.may_reopen
    )
    if not held and not (answer and (calling or thinking)):
        return answer
    if isinstance(thinking, Channels):
        return OwnGrammar(grammar="\n".join(_channel_rules(grammars, answer, calling, thinking)))
    rules, replies = [], []
    if calling:
        rules += _call_rules(grammars, calling)
        if not (calling.required or answer):
            replies.append("free")
            rules += _free_rules(grammars, calling, thinking)
        else:
            replies.append("call more" if calling.form.tag_is == "rare" else "opening calls")
    if answer and not (calling and calling.required):
        replies.append("answer")
        rules.append(f"answer: {answer_rule(answer)}")
    start = f"({' | '.join(replies)})"
    if thinking:
        rules += thinking.rules(grammars)
        start = f"thinking {start}"
        if calling and not calling.guided:
            start += " | unclosed"
            rules += _unclosed_rules(grammars, calling, thinking)
    return OwnGrammar(grammar="\n".join([f"start: {start}", *rules]))


def _channel_rules(
    grammars: Grammars,
    answer: StructuredOutputsParams | None,
    calling: ToolCalling | None,
    channels: Channels,
) -> list[str]:
    """A harmony reply has at most one analysis and one preamble, and then an answer or a call."""
    marker = grammars.marker
    channel, message, end = map(marker, (harmony.CHANNEL, harmony.MESSAGE, harmony.END))
    rules = [f"answer: {answer_rule(answer) if answer else ANY_TEXT}"]
    if channels.answering:
        if calling and calling.required:
            raise InputError("a call cannot be required once the final message has begun")
        return ["start: answer", *rules]
    kind = f'(" " {marker(harmony.CONSTRAIN)} "json")?'
    replies = [f"{channel} {literal(harmony.FINAL)} {kind} {message} answer"]
    if calling:
        rules += _named_rules(grammars, calling)
        call = f"named {marker(harmony.CALL)}?"
        replies = [call] if calling.required else [*replies, call]
    analysis = f"({channel} {literal(harmony.ANALYSIS)} {message} rest)?"
    before = "rest" if channels.opened else "" if channels.reasoned else analysis
    if not answer and calling and not calling.required:  # Its words would count as content.
        before += f" ({channel} {literal(harmony.COMMENTARY)} {message} rest)?"
    return [
        f"start: {before} ({' | '.join(replies)})",
        f"rest: body {marker(harmony.START)} {literal(harmony.ROLE)}",
        f"body{'[lazy]' if end == literal(harmony.END) else ''}: {ANY_TEXT} {end}",
        *rules,
    ]


def _named_rules(grammars: Grammars, calling: ToolCalling) -> list[str]:
    """Defines `named`, which is one call from its name on."""
    rules, options = [], []
    for index, function in enumerate(calling.functions):
        head, tail = calling.form.call_rules(grammars, function.name, f"arguments{index}")
        rules.append(f"arguments{index}: {_arguments(grammars, calling, function)}")
        rules.append(f"tail{index}: {tail}")
        options.append(f"{head} tail{index}")
    return [f"named: {' | '.join(options)}", r"PAD: /[ \n]{1,2}/", *rules]


def _call_rules(grammars: Grammars, calling: ToolCalling) -> list[str]:
    """Defines `opening`, the `calls` that follow it, one `call`, and `more` without a tag."""
    form = calling.form
    several, optional = calling.parallel and not form.one_block, "" if form.needs_brackets else "?"
    return [
        f"opening: {grammars.marker(form.opening)}",
        f"closing: PAD? {grammars.marker(form.closing)}" if form.closing else 'closing: ""',
        "calls: block again PAD?",
        f"again: ({'PAD' if form.gap else ''} opening block)*" if several else 'again: ""',
        f'block: PAD? "["{optional} call rest' if form.takes_list else "block: PAD? call rest",
        f'rest: more "]"{optional} closing' if form.takes_list else "rest: closing",
        f"more: ({literal(form.separator)} call)*" if calling.parallel else 'more: ""',
        f"call: {literal(form.call_start) if form.call_start else ''} named",
        *_named_rules(grammars, calling),
    ]


def _arguments(grammars: Grammars, calling: ToolCalling, function: Function) -> str:
    writer = calling.form.arguments_writer(grammars)
    try:
        if function.grammar is not None:
            return calling.form.input_rule(grammars, checked_lark(function.grammar))
        return json_rule(_closed(function.parameters), strict=function.strict, writer=writer)
    except InputError as error:
        # A tool that may never be called must not fail the request for being hard to read.
        if function.strict or calling.required:
            raise InputError(f"in the tool {function.name!r:.80}, {error}") from None
        return json_rule({"type": "object"}, writer=writer)


def _closed(parameters: Json | None) -> Json:
    """Authors rarely forbid other arguments than those that they list, but always mean to."""
    given = {key: value for key, value in (parameters or {}).items() if value is not None}
    schema = {"type": "object", **(given or {"properties": {}})}
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and schema.keys().isdisjoint([*APPLICATORS, "minProperties"])
    ):
        return {"additionalProperties": False, **schema}
    return schema


def _free_rules(
    grammars: Grammars, calling: ToolCalling, thinking: ReasoningFormat | None
) -> list[str]:
    """Defines `free`, which is any text until a call opens."""
    form, free = calling.form, ["TEXT", "lead calls"]
    rules = [f"lead[lazy]: TEXT ({' | '.join(map(literal, form.openings))})"]
    if grammars.marker(form.opening) != literal(form.opening):
        free.append("TEXT opening calls")
    if form.call_start_opens:
        rules.append(f"untagged_lead[lazy]: TEXT {literal(form.call_start)}")
        free.append("untagged_lead named rest? again PAD?")
    # The lexer would go on reading these as text, unless they cannot begin one.
    starts = [f"{BLANKS} {literal(thinking.opening)}"] if thinking else []
    if form.tag_is != "needed":
        names = [literal(json_text(function.name)) for function in calling.functions]
        rules += [f"BARE{index}: {UNTAGGED_START} {name}" for index, name in enumerate(names)]
        starts.append(f"{UNTAGGED_START} ({' | '.join(names)})")
        first = " | ".join(f"BARE{index} tail{index}" for index in range(len(names)))
        free.append(f'({first}) more "]"?')
    text = f"{ANY_TEXT} & ~(({' | '.join(starts)}) {ANY_TEXT})" if starts else ANY_TEXT
    return [f"free: {' | '.join(free)}", f"TEXT: {text}", *rules]


def _unclosed_rules(
    grammars: Grammars, calling: ToolCalling, thinking: ReasoningFormat
) -> list[str]:
    """Defines `unclosed`, which is reasoning that a call ends in place of the closing tag.

    Reasoning may mention the opening tag, so only the start of a call after it counts.
    """
    form, options = calling.form, ["call_in_thought named rest? again PAD?"]
    if grammars.marker(form.opening) != literal(form.opening):
        options.append(f"{ANY_TEXT} opening calls")
    opening = "" if thinking.opened else grammars.marker(thinking.opening)
    return [
        f"unclosed: {opening} ({' | '.join(options)}) ({grammars.marker(thinking.closing)} PAD?)?",
        f"call_in_thought[lazy]: {ANY_TEXT} {regex(form.start_pattern)}",
    ]
