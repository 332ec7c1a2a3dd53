"""Prints a streamed answer, then how fast it came."""

import sys
import time
from collections.abc import Sequence

from qspec_llm.api.llm import LLM
from qspec_llm.chat.template import Message
from qspec_llm.core.params import SamplingParams

# A model can be led to write escape sequences, which a terminal would obey.
VISIBLE = {c: f"\\x{c:02x}" for c in (*range(32), *range(127, 160)) if chr(c) not in "\n\t"}


def stream_answer(llm: LLM, prompt: str | Sequence[Message], params: SamplingParams) -> Message:
    """Returns the reply to a conversation as its next message."""
    before, start = llm.stats(), time.perf_counter()
    content, reasoning = "", ""
    tokens, first, first_tokens = 0, start, 0
    for piece in llm.stream(prompt, params):
        if not tokens:
            first, first_tokens = time.perf_counter(), len(piece.token_ids)
        content += piece.content
        reasoning += piece.reasoning
        tokens += len(piece.token_ids)
        print(
            piece.text.translate(VISIBLE) if sys.stdout.isatty() else piece.text, end="", flush=True
        )
    seconds = time.perf_counter() - first
    print(flush=True)

    drafted, accepted = (llm.stats()[name] - before[name] for name in ("drafted", "accepted"))
    report = [f"{tokens} token{'s' * (tokens != 1)}", f"first in {first - start:.2f} s"]
    if tokens > first_tokens:
        report.append(f"{(tokens - first_tokens) / seconds:.1f} tokens/s")
    report.append(
        f"acceptance {accepted / drafted:.0%} ({accepted} of {drafted} drafts)"
        if drafted
        else "acceptance n/a (no drafts)"
    )
    print(", ".join(report), file=sys.stderr)
    return {"role": "assistant", "content": content, "reasoning": reasoning or None}
