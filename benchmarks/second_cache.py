"""A back end whose drafts come from a second model, or from the same one with a cache of its own.

QSpec does neither. This exists to measure what sharing the weights and the cache is worth.
"""

from dataclasses import dataclass, field, replace

from qspec_llm.core.options import EngineOptions
from qspec_llm.core.rows import Segment
from qspec_llm.engine.loop import Engine


@dataclass
class Progress:
    verified: list[int] = field(default_factory=list)
    """What the verifier has been shown, which ends in any drafts that it rejected."""
    held: list[int] = field(default_factory=list)
    """The tokens in the drafter's cache."""
    in_prompt: bool = True


class SecondCache:
    def __init__(self, verifier, drafter, draft_bits, prompt_bits):
        self.program, self.name = verifier.program, verifier.name
        self.weight_bytes = verifier.weight_bytes + drafter.weight_bytes
        self.verifier, self.drafter = verifier, drafter
        self.draft_bits, self.prompt_bits = draft_bits, prompt_bits
        self.sequences = {}
        """By their first page."""

    def allocate_cache(self, pages):
        self.verifier.allocate_cache(pages)
        self.drafter.allocate_cache(pages)

    def run(self, segments, bits):
        return self.verify(segments) if bits == 16 else self.draft(segments)

    def verify(self, segments):
        prompts = []
        for segment in segments:
            if segment.start == 0:
                self.sequences[segment.pages[0]] = Progress()
            sequence = self.sequences[segment.pages[0]]
            sequence.verified[segment.start :] = segment.tokens
            if sequence.in_prompt:
                prompts.append(Segment(segment.tokens, segment.start, segment.pages, 0))
                sequence.held += segment.tokens
                sequence.in_prompt = not segment.outputs
        if prompts:
            self.drafter.run(prompts, self.prompt_bits)
        return self.verifier.run(segments, 16)

    def draft(self, segments):
        """A pass also takes the accepted tokens that the drafter has not seen."""
        longer = []
        for segment in segments:
            sequence = self.sequences[segment.pages[0]]
            first = min(len(sequence.held), segment.start)
            unseen = sequence.verified[first : segment.start]
            sequence.held[first:] = tokens = [*unseen, *segment.tokens]
            longer.append(replace(segment, tokens=tokens, start=first))
        return self.drafter.run(longer, self.draft_bits)


def drafted_by(verifier, drafter, draft_bits, prompt_bits, **options):
    """An engine over two engines' back ends. It takes their caches, so they must not run again."""
    backend = SecondCache(verifier.backend, drafter.backend, draft_bits, prompt_bits)
    chosen = EngineOptions(draft="a4", enable_prefix_caching=False, **options)
    return Engine(backend, chosen, verifier.tokenizer)
