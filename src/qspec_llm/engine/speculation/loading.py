"""Opens a model with its drafters, and picks the proposers that the options allow.

Each drafter is imported where it is opened, since most models start with none.
"""

from collections.abc import Iterable

from qspec_llm.backends import Backend, open_backend, open_drafter
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.draft_head import DraftHead
from qspec_llm.core.errors import InputError
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.planes import weights_for
from qspec_llm.core.program import Program
from qspec_llm.core.published_head import BlockHead
from qspec_llm.engine.speculation.lookup import DraftFunction, FunctionLookup, NgramLookup
from qspec_llm.engine.speculation.proposer import Drafter, Proposer
from qspec_llm.engine.speculation.self_speculation import SelfSpeculation
from qspec_llm.engine.speculation.speculator import Speculator
from qspec_llm.models import build_program
from qspec_llm.models.heads import is_head, load_head, mtp_head
from qspec_llm.text.vocabulary import check_same_tokens


def open_models(
    model: ModelAssets, program: Program, options: EngineOptions, draft_model: ModelAssets | None
) -> tuple[Backend, list[Drafter]]:
    small = None
    if draft_model is not None and is_head(draft_model.config):
        if "mtp" in options.draft_spec.parts:
            raise InputError(
                f"draft {options.draft} cannot use the MTP head beside the draft head "
                f"{draft_model.name}; leave out one of them"
            )
        # The model gives one set of hidden states, so this head takes an MTP head's place.
        head: DraftHead | BlockHead | None = load_head(draft_model, model, program)
    else:
        small = draft_model
        head = mtp_head(model, program) if options.draft_spec.allows("mtp") else None
    if draft_model is not None:
        check_same_tokens(model, draft_model)
    if head is not None:
        # Embeddings pool the state after the final norm, so that always ends the row.
        final = () if head.layers[-1:] >= (program.layers,) else (program.layers,)
        program = program.with_hidden_layers(head.layers + final)
    weights = weights_for(model, program, options.planes)
    backend = open_backend(options.device, program, weights, options.threads, options)
    drafters: list[Drafter] = []
    if small is not None:
        from qspec_llm.engine.speculation.draft_model import DraftModel

        own = build_program(small.config).with_cache_bits(options.cache_bits)
        drafters.append(DraftModel(options, open_drafter(backend, own, small.weights), backend))
    if head is not None:
        drafters.append(_open_head(head, backend, options))
    return backend, drafters


def _open_head(head: DraftHead | BlockHead, main: Backend, options: EngineOptions) -> Drafter:
    from qspec_llm.engine.speculation.block import BlockProposer
    from qspec_llm.engine.speculation.fitted_head import FittedHeadProposer
    from qspec_llm.engine.speculation.head import HeadProposer

    if isinstance(head, BlockHead):
        return BlockProposer(options, head, main)
    program = head.program.with_cache_bits(options.cache_bits)
    backend = open_drafter(main, program, head.weights, borrows=True)
    if not program.caches:
        return FittedHeadProposer(backend, head)
    return HeadProposer(options, backend, head, "mtp" if head.name == "mtp" else "model")


def open_speculator(
    options: EngineOptions,
    backend: Backend,
    drafters: Iterable[Drafter],
    function: DraftFunction | None,
) -> Speculator:
    """A caller's function is the only proposer, if there is one."""
    if function is not None:
        return Speculator(options, [], FunctionLookup(function, backend.program.vocab), named=True)
    spec = options.draft_spec
    allowed = [drafter for drafter in drafters if spec.allows(drafter.option)]
    if "mtp" in spec.parts and not any(drafter.option == "mtp" for drafter in allowed):
        raise InputError(
            f"draft {options.draft} needs a model that comes with an MTP head, as Qwen3.5 does; "
            "this one has no mtp tensors"
        )
    proposers: list[Proposer] = list(allowed)
    if spec.allows("a4", "a8", "sparse", "w4"):
        proposers.append(SelfSpeculation(options, backend))
    lookup = NgramLookup() if spec.allows("lookup") else None
    return Speculator(options, proposers, lookup, named=not spec.auto)
