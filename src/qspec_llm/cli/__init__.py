"""The `qspec` command."""

import logging
import os
import signal
import sys

import typer

from qspec_llm.cli.bench import bench
from qspec_llm.cli.chat import chat
from qspec_llm.cli.evaluate import evaluate
from qspec_llm.cli.generate import generate
from qspec_llm.cli.info import info
from qspec_llm.cli.quantize import quantize
from qspec_llm.cli.serve import serve
from qspec_llm.core.errors import QSpecError

INTERRUPTED = 130

app = typer.Typer(
    help="Run 4-bit language models that draft and verify with one set of weights.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, chat, quantize, serve, bench, info):
    app.command()(command)
app.command("eval")(evaluate)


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
