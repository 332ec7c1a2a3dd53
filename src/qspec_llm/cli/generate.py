from typing import Annotated

import typer

from qspec_llm.cli.answer import stream_answer
from qspec_llm.cli.flags import Model, SamplingFlags, with_flags
from qspec_llm.errors import InputError
from qspec_llm.llm import LLM
from qspec_llm.options import EngineOptions


@with_flags
def generate(
    model: Model,
    sampling: SamplingFlags,
    options: EngineOptions,
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="The text to continue.")],
    chat: Annotated[bool, typer.Option("--chat", help="Send it as a user's message.")] = False,
) -> None:
    """Stream an answer to stdout, then its speed and acceptance to stderr."""
    params = sampling.params()
    if not prompt:
        raise InputError("the prompt is empty")
    llm = LLM(model, **vars(options))
    stream_answer(llm, [{"role": "user", "content": prompt}] if chat else prompt, params)
