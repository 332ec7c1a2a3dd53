"""The windows of tokens that a model is calibrated on.

A window's first token must count, since its activations can be 20,000 times the usual. A
calibration without such tokens takes SmolLM2-135M from a perplexity of about 24 to 29.
"""

import json
from collections.abc import Iterator, Sequence
from importlib import resources

from qspec_llm.backends import Backend
from qspec_llm.chat.prompt.template import Message
from qspec_llm.chat.turns import Chat
from qspec_llm.core.errors import InputError, ModelError, QSpecError
from qspec_llm.core.program import Program
from qspec_llm.core.prompts import as_messages
from qspec_llm.core.rows import PRECEDING_TOKENS, Sampling, Segment, pages_for
from qspec_llm.text.tokenizer import Tokenizer

WINDOW_TOKENS = 256
MIN_TOKENS = 32
MAX_CHARACTERS_A_TOKEN = 32
WRITTEN_TOGETHER = 32

Documents = Sequence[str | Sequence[Message]]


def builtin_text() -> str:
    return _resource("calibration.txt")


def window_size(program: Program) -> int:
    return max(2, min(WINDOW_TOKENS, program.max_positions))


def builtin_documents(tokenizer: Tokenizer) -> Documents:
    """Adds conversations for a chat model, whose template has tokens that text never does."""
    lines = _resource("conversations.jsonl").splitlines() if _can_chat(Chat(tokenizer)) else []
    return [builtin_text(), *map(json.loads, lines)]


def further_windows(tokenizer: Tokenizer, program: Program, limit: int) -> list[list[int]]:
    """Cuts up to `limit` tokens of the openings, which are short but on many subjects."""
    return cut_windows(["\n".join(_openings())], tokenizer, program, limit)


def cut_windows(
    documents: Documents, tokenizer: Tokenizer, program: Program, limit: int
) -> list[list[int]]:
    """Cuts up to `limit` tokens. Texts run on, and each conversation starts a window."""
    opening, size = tokenizer.encode("")[:1], window_size(program)
    windows: list[list[int]] = []
    total, running, chat = 0, False, Chat(tokenizer)
    for document in documents:
        if isinstance(document, str):
            text = "\n\n" * running + document[: MAX_CHARACTERS_A_TOKEN * limit]
            ids = tokenizer.encode(text, add_special_tokens=False)
        else:
            ids, running = chat.encode(document, add_generation_prompt=False), False
        for token in ids:
            if not running or len(windows[-1]) == size:
                windows.append([] if [token] == opening else list(opening))
                total, running = total + len(windows[-1]), True
            windows[-1].append(token)
            if (total := total + 1) >= limit:
                break
        if total >= limit:
            break
        running = running and isinstance(document, str)
    if total < MIN_TOKENS:
        raise InputError(f"the calibration text has {total} tokens; it needs {MIN_TOKENS} or more")
    return [_known(window, program) for window in windows]


def write_windows(backend: Backend, tokenizer: Tokenizer, count: int) -> Iterator[list[int]]:
    """Text that the model writes itself, from openings on many subjects."""
    program, size = backend.program, window_size(backend.program)
    pages, lines = pages_for(size), _openings()
    together = min(count, WRITTEN_TOGETHER)
    backend.allocate_cache(pages * together, states=together)
    ends = tuple(token for token in sorted(tokenizer.eos_token_ids) if token < program.vocab)
    chat = Chat(tokenizer)
    for first in range(0, count, WRITTEN_TOGETHER):
        numbers = range(first, min(count, first + WRITTEN_TOGETHER))
        windows = [
            _known(_opening(lines[n % len(lines)], tokenizer, chat), program) for n in numbers
        ]
        segments = [
            Segment(
                window,
                0,
                range(slot * pages, (slot + 1) * pages),
                # Without a floor, a small model's text decays into nonsense.
                sampling=Sampling(1.0, min_p=0.01, stream=n, banned=ends, banned_until=size),
                state=slot,
            )
            for slot, (n, window) in enumerate(zip(numbers, windows, strict=True))
        ]
        while unfinished := [p for p in zip(windows, segments, strict=True) if len(p[0]) < size]:
            choices = backend.run([segment for _, segment in unfinished], 8).choices
            for (window, segment), choice in zip(unfinished, choices, strict=True):
                if choice.token < 0:
                    raise ModelError("the model's logits are not finite")
                segment.tokens, segment.start = [choice.token], len(window)
                segment.preceding = window[-PRECEDING_TOKENS:]
                window.append(choice.token)
        yield from (window[:size] for window in windows)


def _openings() -> list[str]:
    return [line.replace("\\n", "\n") for line in _resource("openings.txt").splitlines()]


def _opening(text: str, tokenizer: Tokenizer, chat: Chat) -> list[int]:
    """One that ends in a question mark is put to a chat model as a message."""
    if text.endswith("?") and _can_chat(chat):
        return chat.encode(as_messages(text))
    return tokenizer.encode(text)


def _can_chat(chat: Chat) -> bool:
    """A template that is missing or broken must not keep a model from being quantized."""
    turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant") * 2]
    try:
        return bool(chat.encode(turns) and chat.encode(turns[:1]))
    except QSpecError:
        return False


def _known(ids: list[int], program: Program) -> list[int]:
    if max(ids) >= program.vocab:
        raise ModelError(f"the tokenizer gives ids beyond the model's {program.vocab} tokens")
    return ids


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
