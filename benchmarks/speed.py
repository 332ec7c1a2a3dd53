"""Times plain decoding and prefill through the public `LLM`.

Run as a script, it answers a line of JSON on stdin with one on stdout. It imports only public
names, so that the Python of any release can run it.
"""

import json
import random
import sys
import time
from typing import NamedTuple

from qspec_llm import LLM, SamplingParams

ORDINARY_IDS = range(1000, 9000)


class Work(NamedTuple):
    batch: int
    context: int
    tokens: int
    """How many to decode. With none, the prefill is what is timed."""

    @property
    def label(self):
        if self.tokens and self.context > 1:
            return f"Decode after {self.context:,}, batch {self.batch}"
        return f"Decode, batch {self.batch}" if self.tokens else f"Prefill of {self.context:,}"

    def at_most(self, tokens):
        return Work(self.batch, min(self.context, tokens), min(self.tokens, tokens))

    def prompts(self):
        generator = random.Random(0)
        return [generator.choices(ORDINARY_IDS, k=self.context) for _ in range(self.batch)]


def tokens_a_second(llm, *work):
    """The `LLM` must have no prefix cache. A decode's prompt is one token, so it is one step."""
    work = Work(*work)
    params = SamplingParams(max_tokens=work.tokens or 1, temperature=0, ignore_eos=True)
    prompts, start = work.prompts(), time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return work.batch * (work.tokens or work.context) / (time.perf_counter() - start)


def exact_answers(llm, conversations, settings):
    """Gives every token and log-probability, with the floats spelled out bit for bit."""
    results = llm.chat(conversations, SamplingParams(**settings), use_tqdm=False)
    return [
        [token, sorted([other, entry.logprob.hex()] for other, entry in entries.items())]
        for result in results
        for token, entries in zip(
            result.outputs[0].token_ids, result.outputs[0].logprobs, strict=True
        )
    ]


if __name__ == "__main__":
    llm = LLM(sys.argv[1], **json.loads(sys.argv[2]))
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](llm, *arguments)), flush=True)
