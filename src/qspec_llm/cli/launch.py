"""The command that runs a coding agent against a server of its own.

The server is a thread of this process, so it cannot outlast the command, however that ends.
"""

import logging
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from qspec_llm.cli.agents import AGENTS, AgentTarget
from qspec_llm.cli.flags import ChatTemplate, Model, ReasoningEffort, with_flags
from qspec_llm.core import checks
from qspec_llm.core.errors import InputError
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.terminal import say
from qspec_llm.server.options import ServerOptions, api_keys

LOOPBACK = "127.0.0.1"
USUAL_CONTEXT = 32_768
"""An agent's own instructions and tools fill most of a context that is shorter than this."""
FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
"""The terminal sends these to the agent too, which decides what they mean."""
PASSED_ON = (signal.SIGTERM, signal.SIGHUP)
KILLED = 128


@with_flags
def launch(
    agent: Annotated[str, typer.Argument(help=f"One of {', '.join(AGENTS)}.", show_default=False)],
    model: Model,
    options: EngineOptions,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ARGS]", help="For the agent.", show_default=False),
    ] = None,
    reasoning_effort: ReasoningEffort = None,
    override_generation_config: Annotated[
        str | None, typer.Option(help="Sampling settings that the agent leaves out, as JSON.")
    ] = None,
    chat_template: ChatTemplate = None,
    log_file: Annotated[
        Path | None, typer.Option(help="Keep the server's log in this file.")
    ] = None,
) -> None:
    """Run a coding agent with a model, on a server that lasts as long as the agent."""
    package, settings_for = AGENTS[checks.one_of("AGENT", agent, AGENTS)]
    if (program := shutil.which(agent)) is None:
        raise InputError(f"{agent} is not on the PATH; `npm install -g {package}` installs it")
    server = ServerOptions(
        reasoning_effort=reasoning_effort,
        override_generation_config=override_generation_config,
        chat_template=chat_template,
        shutdown_timeout=0,
    )
    keys = api_keys()

    from qspec_llm.server.catalog import OneModel
    from qspec_llm.server.local import open_local
    from qspec_llm.server.pool import ModelPool
    from qspec_llm.server.run import bind, server_thread, tune_interpreter, url_of

    with (
        closing(logging.FileHandler(log_file) if log_file else _HeldErrors()) as log,
        tempfile.TemporaryDirectory(prefix="qspec-") as folder,
        bind(LOOPBACK, 0) as listener,
        open_local(model, options, server) as (served, open_host),
    ):
        served.check_generates()
        if served.tokenizer.assets.chat_template is None:
            raise InputError(f"{model} has no chat template; give one with --chat-template")
        url, context = url_of(listener), served.max_length
        # Agents insist on a key. A random one would keep each run from the last one's disk cache.
        target = AgentTarget(url, keys[0] if keys else "unused", served.name, context, Path(folder))
        settings = settings_for(target)
        say(f"Serving {served.name} to {agent} at {url}, with a context of {context:,} tokens")
        if context < USUAL_CONTEXT:
            say(f"That may be too few for {agent}'s instructions, which want {USUAL_CONTEXT:,}")
        tune_interpreter()
        with (
            _logging_to(log),
            server_thread(lambda: ModelPool(OneModel(served, open_host)), listener, keys, server),
        ):
            command = [program, *settings.arguments, *(arguments or ())]
            status = _run(command, os.environ | _no_proxy() | settings.environment)
    raise typer.Exit(status)


def _no_proxy() -> dict[str, str]:
    """A proxy could not reach the server, and must not be sent the conversation."""
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = given if given == "*" else ",".join(filter(None, [given, LOOPBACK]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def _run(command: list[str], environment: Mapping[str, str]) -> int:
    """Returns the status as a shell gives it. From here on, no signal cuts the clean-up short."""
    for number in FROM_THE_KEYBOARD:
        signal.signal(number, lambda *_: None)  # A child would inherit SIG_IGN.
    agent = subprocess.Popen(command, env=environment)
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: agent.send_signal(number))
    status = agent.wait()
    return KILLED - status if status < 0 else status


class _HeldErrors(logging.Handler):
    """Tells of the server's errors once the agent has given the terminal back."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self._errors: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self._errors[self.format(record)] = None

    def close(self) -> None:
        errors, self._errors = self._errors, {}
        for error in errors:
            say(error)
        super().close()


@contextmanager
def _logging_to(handler: logging.Handler) -> Iterator[None]:
    """A line on stderr would land in the middle of the agent's screen."""
    root = logging.getLogger()
    usual, root.handlers = root.handlers, [handler]
    logging.getLogger("qspec_llm.server").setLevel(logging.INFO)
    try:
        yield
    finally:
        root.handlers = usual
