"""The `qspec` command.

The modules that declare commands import what does the work only when a command runs, so that
`--help`, `--version` and `list` load no model library.
"""

import logging
import os
import signal
import sys
from typing import Annotated

import typer

import qspec_llm
from qspec_llm.cli.bench import bench
from qspec_llm.cli.chat import chat
from qspec_llm.cli.evaluate import evaluate
from qspec_llm.cli.generate import generate
from qspec_llm.cli.models import info, list_models, pull, remove
from qspec_llm.cli.quantize import quantize
from qspec_llm.cli.run_batch import run_batch
from qspec_llm.cli.serve import serve
from qspec_llm.core.errors import QSpecError

INTERRUPTED = 130

app = typer.Typer(
    help="Run 4-bit language models that draft and verify with one set of weights.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, chat, serve, run_batch, pull):
    app.command()(command)
app.command("list")(list_models)
app.command("rm")(remove)
for command in (info, quantize, bench):
    app.command()(command)
app.command("eval")(evaluate)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"qspec {qspec_llm.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    logging.basicConfig(format="%(message)s")
    # As Ctrl-C does, this unwinds the stack, which removes half-written files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except MemoryError:
        _fail("out of memory")
    except (QSpecError, OSError) as error:
        _fail(str(error))
    except SystemExit as stop:
        if stop.code == INTERRUPTED:
            _interrupted()
        raise
    except BaseException as error:
        # A library that is interrupted while it loads may raise an error of its own instead.
        if _began_as_interrupt(error):
            _interrupted()
        raise


def _began_as_interrupt(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__ or error.__cause__
    return error is not None


def _interrupted() -> None:
    print("qspec: interrupted", file=sys.stderr)
    sys.exit(INTERRUPTED)


def _fail(message: str) -> None:
    print(f"qspec: error: {message}", file=sys.stderr)
    sys.exit(2)
