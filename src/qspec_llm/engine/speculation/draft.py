"""The tokens that are proposed for one sequence in one round."""

from dataclasses import dataclass, field

from qspec_llm.core.results import Source
from qspec_llm.core.rows import SampledToken, Segment
from qspec_llm.engine.sequence import Sequence
from qspec_llm.engine.speculation.acceptance import Proposal, RatedProposal

LEAST_CARRIED = 0.15
"""An n-gram proposal with this chance is worth a row of a draft pass, since it may save a pass."""


@dataclass(eq=False, slots=True)
class Draft:
    sequence: Sequence
    context: int
    """This was the sequence's length when the round began."""
    room: int
    """It may hold this many tokens."""
    tokens: list[int] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    survivals: list[float] = field(default_factory=list)
    """Each is the chance that a token is accepted, and all before it too."""
    proposals: list[list[RatedProposal]] = field(default_factory=list)
    """These competed for each position. The verifier's tokens will tell which were right."""
    lookahead: list[RatedProposal] = field(default_factory=list)
    """These n-gram proposals may follow `tokens`."""
    inputs: list[int] | None = None
    """The latest draft pass ran the last known token and these, so its cache holds them."""

    @property
    def sampled(self) -> bool:
        return self.sequence.sampling.temperature > 0

    @property
    def survival(self) -> float:
        return self.survivals[-1] if self.survivals else 1.0

    def add(self, chosen: RatedProposal, source: Source, competing: list[RatedProposal]) -> None:
        self.survivals.append(self.survival * chosen.chance)
        self.tokens.append(chosen.token)
        self.sources.append(source)
        self.proposals.append(competing)

    def cut(self, count: int) -> None:
        del self.tokens[count:], self.sources[count:], self.survivals[count:]

    def usable(self, proposals: list[Proposal]) -> list[Proposal]:
        """Cuts proposals to the room and the grammar. The verifier's own token can be the end."""
        sequence, tokens = self.sequence, list[int]()
        for token, _ in proposals[: self.room - len(self.tokens)]:
            if token < 0 or token in sequence.end_tokens:
                break
            tokens.append(token)
        if tokens and sequence.constraint is not None:
            return proposals[: sequence.constraint.allowed(self.tokens + tokens) - len(self.tokens)]
        return proposals[: len(tokens)]

    def next_segment(self, sequence: Sequence, carry: bool = True) -> Segment:
        """Returns the rows of the next draft pass, for `sequence` as the drafter's cache has it.

        Likely n-gram proposals ride along, so that one pass may draft several tokens.
        """
        carried, survival = list[int](), 1.0
        for proposal in self.lookahead[: self.room - len(self.tokens) - 1] if carry else ():
            if (survival := survival * proposal.chance) < LEAST_CARRIED:
                break
            carried.append(proposal.token)
        skip = min(self.rows_cached(self.tokens), len(self.tokens))
        if skip:  # The first pass also ran any other known tokens that the cache lacked.
            skip += sequence.pending - 1
        self.inputs = self.tokens + carried
        segment = sequence.segment(sequence.pending, self.inputs, skip)
        segment.outputs, segment.drafting = 1 + len(carried), True
        if segment.masks is not None:
            segment.masks = segment.masks[-segment.outputs :]
        return segment

    def read(self, choices: list[SampledToken]) -> list[Proposal]:
        """Takes the choices of `next_segment`'s pass, as far as they follow its carried rows."""
        carried = (self.inputs or [])[len(self.tokens) :]
        agreed = common_prefix([choice.token for choice in choices], carried)
        return list(map(Proposal.by_margin, choices[: agreed + 1]))

    def rows_cached(self, tokens: list[int]) -> int:
        """Counts the rows, from the last known token on, that a draft pass wrote for `tokens`."""
        return 0 if self.inputs is None else 1 + common_prefix(self.inputs, tokens)


def common_prefix(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
