"""The `qspec` command.

The modules that declare commands import what does the work only when a command runs, so that
`--help`, `--version` and `list` load no model library.
"""

import gc
import logging
import pkgutil
import signal
import sys
from collections.abc import Iterable
from typing import Annotated, Any, NoReturn

import typer

import qspec_llm
from qspec_llm.cli import streams
from qspec_llm.cli.environment import FlagsFromEnvironment
from qspec_llm.core.errors import QSpecError
from qspec_llm.core.terminal import say

FAILED = 2
INTERRUPTED = 128 + signal.SIGINT
READER_LEFT = 128 + signal.SIGPIPE
YOUNG_OBJECTS = 20_000
"""The collector runs after this many new objects. At Python's 700 it slows the imports."""
COMMANDS = {
    "generate": "generate:generate",
    "chat": "chat:chat",
    "serve": "serve:serve",
    "launch": "launch:launch",
    "ps": "ps:ps",
    "run-batch": "run_batch:run_batch",
    "verify": "verify:verify",
    "pull": "models:pull",
    "list": "models:list_models",
    "rm": "models:remove",
    "info": "models:info",
    "quantize": "quantize:quantize",
    "train-draft": "train_draft:train_draft",
    "bench": "bench:bench",
    "eval": "evaluate:evaluate",
    "study": "study:study",
}
"""Maps each command to its module and function."""


def _show_version(asked: bool) -> None:
    if asked:
        print(f"qspec {qspec_llm.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def make_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    made = typer.Typer(
        help="Run 4-bit language models that draft and verify with one set of weights.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in names:
        command = pkgutil.resolve_name(f"{__name__}.{COMMANDS[name]}")
        made.command(name, cls=FlagsFromEnvironment)(command)
    return made


def app(arguments: list[str] | None = None, **settings: Any) -> Any:
    """Typer builds the flags of all its commands, so it is given only the one that runs."""
    arguments = sys.argv[1:] if arguments is None else arguments
    return make_app(COMMANDS.keys() & arguments[:1] or COMMANDS)(arguments, **settings)


def main() -> None:
    gc.set_threshold(YOUNG_OBJECTS)
    streams.open_streams()
    logging.basicConfig(format="%(message)s")
    # As Ctrl-C does, this unwinds the stack, which removes half-written files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        try:
            app()
        finally:
            sys.stdout.flush()  # At exit, Python would report a failure with a traceback.
    except BaseException as error:
        if isinstance(error, OSError):
            streams.discard(streams.STDOUT)  # It may hold text that it could not write.
        # Typer turns these two into exits, and a library that is loading into errors of its own.
        if _began_as(error, KeyboardInterrupt):
            _exit("interrupted", INTERRUPTED)
        if isinstance(error, BrokenPipeError | SystemExit) and _began_as(error, BrokenPipeError):
            sys.exit(READER_LEFT)
        if isinstance(error, MemoryError):
            _exit("error: out of memory", FAILED)
        if isinstance(error, QSpecError | OSError):
            _exit(f"error: {error}", FAILED)
        raise


def _began_as(error: BaseException | None, kind: type[BaseException]) -> bool:
    while error is not None and not isinstance(error, kind):
        error = error.__context__ or error.__cause__
    return error is not None


def _exit(message: str, status: int) -> NoReturn:
    say(f"qspec: {message}")
    sys.exit(status)
