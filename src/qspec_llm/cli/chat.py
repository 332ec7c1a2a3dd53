import contextlib
import importlib
import sys
from typing import Annotated

import typer

from qspec_llm.api.llm import LLM
from qspec_llm.chat.template import Message
from qspec_llm.cli.answer import stream_answer
from qspec_llm.cli.flags import Model, SamplingFlags, with_flags
from qspec_llm.core.errors import InputError
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.params import SamplingParams

HELP = "Ctrl-C stops an answer, /reset starts again, /exit or Ctrl-D leaves."


@with_flags
def chat(
    model: Model,
    sampling: SamplingFlags,
    options: EngineOptions,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
) -> None:
    """Hold a conversation in the terminal."""
    params = sampling.params()
    llm = LLM(model, **vars(options))
    opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    # Never iterated: it only finds a missing template before the user has typed anything.
    llm.stream([*opening, {"role": "user", "content": "Hello"}], SamplingParams()).close()
    messages, interactive = opening, sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives input() line editing and history.
        print(HELP, file=sys.stderr)
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/exit":
            return
        if line == "/reset":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, stream_answer(llm, asked, params)]
            except (InputError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                print(f"\n{str(error) or 'Stopped'}. {HELP}", file=sys.stderr)
