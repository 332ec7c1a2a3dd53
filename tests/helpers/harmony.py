"""A template with the habits of gpt-oss's, and tokenizers that know its tags."""

import functools

import tokenizers
from helpers.templates import NAMES, refusing

from qspec_llm.chat.turns import Chat
from qspec_llm.core.assets import TextAssets
from qspec_llm.text.tokenizer import Tokenizer

TAGS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
TAGS += ["<|call|>", "<|return|>"]
OPENING, NEXT = "<|start|>assistant", "<|end|><|start|>assistant"
ANALYSIS, PREAMBLE, FINAL = (
    f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final")
)
# It needs each tool's description, and an enum's default as text. It shows one call of a message,
# and what comes with that as analysis, until an answer follows. Instructions must come first.
TEMPLATE = (
    "<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% for t in tools or [] %}<|start|>developer<|message|>"
    "{{ t.function.name + ': ' + t.function.description }}{{ t.function.parameters or '' }}"
    "{% for p in ((t.function.parameters or {}).properties or {}).values() if p.enum %}"
    "{{ ' or ' + p.default if p.default is defined }}{% endfor %}<|end|>"
    "{% endfor %}{% set n = namespace(called='') %}{% for m in messages %}"
    "{% set answered = messages[loop.index:] | selectattr('role', 'eq', 'assistant')"
    " | rejectattr('tool_calls') | list %}"
    "{% if m.tool_calls %}" + refusing("m.content and m.thinking") + "{% if not answered and"
    " (m.content or m.thinking) %}" + OPENING + ANALYSIS + "{{ m.content or m.thinking }}<|end|>"
    "{% endif %}{% set n.called = m.tool_calls[0].function.name %}"
    "<|start|>assistant to=functions.{{ n.called }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}" + refusing("not n.called") + "<|start|>functions.{{ n.called }}"
    " to=assistant" + PREAMBLE + "{{ m.content }}<|end|>"
    "{% elif m.role == 'assistant' %}{% set n.called = '' %}" + OPENING + FINAL + "{{ m.content }}"
    "<|end|>{% elif m.role == 'user' or loop.first %}"
    "<|start|>{{ m.role | replace('system', 'developer') }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '" + OPENING + "' if add_generation_prompt }}"
)


def call_to(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"


@functools.cache
def tokenizer_of(tags="special"):
    """The tags are "special" tokens, or only "added" ones, as in some GGUF files."""
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(['{"a": "b"} final'] * 2, vocab_size=270, show_progress=False)
    inner.add_special_tokens(["<s>", "</s>", *(TAGS if tags == "special" else TAGS[-2:])])
    inner.add_tokens([] if tags == "special" else TAGS[:-2])
    return Tokenizer(TextAssets(inner.to_str(), TEMPLATE, NAMES))


@functools.cache
def chat_of(tags="special"):
    return Chat(tokenizer_of(tags))
