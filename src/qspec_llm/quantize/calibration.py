"""The windows of tokens that a model is calibrated on."""

from collections.abc import Iterator, Sequence
from importlib import resources

from qspec_llm.backends import Backend
from qspec_llm.batch import Sampling, Segment, pages_for
from qspec_llm.errors import InputError, ModelError
from qspec_llm.program import Program
from qspec_llm.text.prompt_files import as_messages
from qspec_llm.text.template import Message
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


def cut_windows(
    documents: Documents, tokenizer: Tokenizer, program: Program, limit: int
) -> list[list[int]]:
    """The documents end to end, as far as `limit` tokens."""
    ids: list[int] = []
    for document in documents:
        if isinstance(document, str):
            text = "\n\n" * bool(ids) + document[: MAX_CHARACTERS_A_TOKEN * limit]
            ids += tokenizer.encode(text, add_special_tokens=False)
        else:
            ids += tokenizer.encode_chat(document, {"add_generation_prompt": False})
        if len(ids) >= limit:
            break
    if len(ids) < MIN_TOKENS:
        raise InputError(
            f"the calibration text has {len(ids)} tokens; it needs {MIN_TOKENS} or more"
        )
    opening = tokenizer.encode("")[:1]
    step = window_size(program) - len(opening)
    ids = _known(opening + ids, program)[len(opening) :][: limit - limit // step * len(opening)]
    return [opening + ids[first : first + step] for first in range(0, len(ids), step)]


def write_windows(backend: Backend, tokenizer: Tokenizer, count: int) -> Iterator[list[int]]:
    """Text that the model writes itself, from openings on many subjects."""
    program, size = backend.program, window_size(backend.program)
    pages, lines = pages_for(size), _resource("openings.txt").splitlines()
    backend.allocate_cache(pages * min(count, WRITTEN_TOGETHER))
    ends = tuple(token for token in sorted(tokenizer.eos_token_ids) if token < program.vocab)
    for first in range(0, count, WRITTEN_TOGETHER):
        numbers = range(first, min(count, first + WRITTEN_TOGETHER))
        windows = [_known(_opening(lines[n % len(lines)], tokenizer), program) for n in numbers]
        segments = [
            Segment(
                window,
                0,
                range(slot * pages, (slot + 1) * pages),
                # Without a floor, a small model's text decays into nonsense.
                sampling=Sampling(1.0, min_p=0.01, stream=n, banned=ends, banned_until=size),
            )
            for slot, (n, window) in enumerate(zip(numbers, windows, strict=True))
        ]
        while unfinished := [p for p in zip(windows, segments, strict=True) if len(p[0]) < size]:
            choices = backend.run([segment for _, segment in unfinished], 8).choices
            for (window, segment), choice in zip(unfinished, choices, strict=True):
                if choice.token < 0:
                    raise ModelError("the model's logits are not finite")
                segment.tokens, segment.start = [choice.token], len(window)
                window.append(choice.token)
        yield from (window[:size] for window in windows)


def _opening(line: str, tokenizer: Tokenizer) -> list[int]:
    """A line that ends in a question mark is put to a chat model as a message."""
    text = line.replace("\\n", "\n")
    if text.endswith("?") and tokenizer.assets.chat_template is not None:
        return tokenizer.encode_chat(as_messages(text))
    return tokenizer.encode(text)


def _known(ids: list[int], program: Program) -> list[int]:
    if max(ids) >= program.vocab:
        raise ModelError(f"the tokenizer gives ids beyond the model's {program.vocab} tokens")
    return ids


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
