"""A small template for each family of models, with that family's tags and habits."""

import functools

import tokenizers
from helpers.templates import ASK, LIST_TOOLS, NAMES, refusing, turns
from helpers.tool_formats import GEMMA, GENERIC, GRANITE, HERMES, LFM, LLAMA, MISTRAL, PHI, XML

from qspec_llm.chat.turns import Chat
from qspec_llm.core.assets import TextAssets
from qspec_llm.text.tokenizer import Tokenizer

LATE_SYSTEM = refusing("m.role == 'system' and not loop.first")
NO_QUESTION = refusing("not messages | selectattr('role', 'eq', 'user') | list")
IN_XML = (
    "{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, value in c.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}"
)
# Only some keywords of a schema are shown. Results are shown only right after their calls, inside
# the model's turn. The content comes last and ends the turn, and a second assistant opens none.
INSIDE_TURN = (
    "{% macro walk(schema) %}"
    "{% for name, inner in (schema.properties or {}).items() if name != 'description' %}"
    "{{ name }}({{ inner.description }} {{ inner.type }} {{ inner.enum }}{{ walk(inner) }})"
    "{% endfor %}{% endmacro %}"
    "{% for t in tools or [] %}{{ t.function.name }} {{ t.function.description }}"
    "{{ walk(t.function.parameters or {}) }}{% endfor %}"
    "{% set n = namespace(role='', open=false) %}"
    "{% for m in messages %}{% if m.role != 'tool' %}{% set at = loop.index %}"
    "{% if m.role != 'assistant' or n.role != 'assistant' %}"
    "<s>{{ 'system' if loop.first and m.role == 'developer' else m.role }}\n{% endif %}"
    "{% if m.reasoning and m.tool_calls %}<|channel>thought\n{{ m.reasoning }}<channel|>{% endif %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}"
    "{% for key, value in c.function.arguments.items() %}{{ key }}:"
    """{{ '<|"|>' ~ value ~ '<|"|>' if value is string else value | tojson }}"""
    "{{ ',' if not loop.last }}{% endfor %}}<tool_call|>{% endfor %}"
    "{% for r in messages[at:] if m.tool_calls %}{% if r.role != 'tool' %}{% break %}{% endif %}"
    "<|tool_response>{{ r.content }}<tool_response|>{% endfor %}"
    "{{ m.content.split('<channel|>')[-1] }}{{ '</s>' if m.content or not m.tool_calls }}"
    "{% set n.role = m.role %}{% set n.open = m.tool_calls %}{% endif %}{% endfor %}"
    "{% if not n.open %}" + ASK + "{% endif %}"
)
NINE_CHARACTERS = (
    "{% for c in m.tool_calls %}" + refusing("c.id | length != 9") + "{% endfor %}"
) + refusing("m.role == 'tool' and m.tool_call_id | length != 9")
SPEAKERS = "messages | selectattr('role', 'in', ['user', 'assistant']) | rejectattr('tool_calls')"
IN_TURN = f"{{% for m in {SPEAKERS} %}}" + refusing("m.role != loop.cycle('user', 'assistant')")

TEMPLATES = {
    "qwen3.5": NO_QUESTION
    + LIST_TOOLS
    + turns(LATE_SYSTEM + "{{ m.content }}" + IN_XML)
    + "<think>\n{% if not enable_thinking %}</think>{% endif %}",
    "gemma4": INSIDE_TURN,
    "granite": "{% if tools and messages[0].role != 'system' %}Start with <|tool_call|>.{% endif %}"
    "{% if thinking %}Use <think></think> and <response></response>.{% endif %}"
    + LIST_TOOLS
    + turns("{{ m.content }}"),
    "smollm3": "Use <think>.{% if tools %}Use <tool_call>.{% endif %}"
    + LIST_TOOLS
    + "{{ messages[0].content if messages[0].role == 'system' }}"
    + turns("{{ m.content }}", "m.role != 'system'"),
    "phi4": turns(
        "{{ m.content + '' }}{% if m.tools %}{{ '<|tool|>' + m.tools + '<|/tool|>' }}{% endif %}"
    ),
    "mistral": IN_TURN
    + "{% endfor %}"
    + LIST_TOOLS
    + turns(
        LATE_SYSTEM + NINE_CHARACTERS + "{{ m.tool_call_id }}{{ m.content }}"
        "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | tojson }}{% endif %}"
    ),
    "llama": LIST_TOOLS
    + turns(
        refusing("m.tool_calls | length > 1")
        + "<|start_header_id|>{{ 'ipython' if m.role == 'tool' }}"
        "{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}"
    ),
    "lfm2": "{{ 'List of tools: [' if tools }}" + LIST_TOOLS + turns("{{ m.content }}"),
    "smollm2": turns("{{ m.content }}"),
}
FORMS = {
    "qwen3.5": XML,
    "gemma4": GEMMA,
    "granite": GRANITE,
    "smollm3": HERMES,
    "phi4": PHI,
    "mistral": MISTRAL,
    "llama": LLAMA,
    "lfm2": LFM,
    "smollm2": GENERIC,
}
TAGS = sorted({tag for form in FORMS.values() for tag in form.tags})
TAGS += ["<think>", "</think>", "<|channel>", "<channel|>", "<|tool_response>"]


@functools.cache
def tokenizer_of(tags):
    """The tags are "special" tokens, "added" ones, or only "text"."""
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(['{"name": "a"}>\n<'] * 2, vocab_size=270, show_progress=False)
    inner.add_special_tokens(["<s>", "</s>", *(TAGS if tags == "special" else ())])
    if tags == "added":
        inner.add_tokens(TAGS)
    return Tokenizer(TextAssets(inner.to_str(), None, NAMES))


@functools.cache
def chat_of(family, tags="special"):
    return Chat(tokenizer_of(tags), TEMPLATES[family])
