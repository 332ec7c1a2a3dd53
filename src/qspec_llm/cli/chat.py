from typing import Annotated

import typer

from qspec_llm.cli.flags import Model, SamplingFlags, System, with_flags
from qspec_llm.core.options import EngineOptions


@with_flags
def chat(
    model: Model,
    sampling: SamplingFlags,
    options: EngineOptions,
    system: System = None,
    history: Annotated[
        bool, typer.Option(help="Keep what you type for the arrow keys of later runs.")
    ] = True,
) -> None:
    """Hold a conversation in the terminal."""
    from qspec_llm.api.llm import LLM
    from qspec_llm.cli.dialogue import Dialogue, converse, converse_by_pipe
    from qspec_llm.cli.piped import is_piped

    params = sampling.params()
    dialogue = Dialogue(LLM(model, **vars(options)), params, system, options.kv_cache_tokens)
    if is_piped():
        converse_by_pipe(dialogue)
    else:
        from qspec_llm.cli.line_editor import open_editor

        converse(dialogue, open_editor(history))
