import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from qspec_llm.cli.flags import with_flags
from qspec_llm.cluster import ClusterOptions, ray_extra
from qspec_llm.core import checks
from qspec_llm.core.errors import InputError
from qspec_llm.core.options import EngineOptions
from qspec_llm.server.options import API_KEY_VARIABLE, PoolOptions, ServerOptions, api_keys

if TYPE_CHECKING:
    from qspec_llm.server.pool import ModelPool

log = logging.getLogger(__name__)


@with_flags
def serve(
    server: ServerOptions,
    pool: PoolOptions,
    cluster: ClusterOptions,
    options: EngineOptions,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="Hub ids, folders or GGUF files. One is loaded at the start. Several are loaded "
            "on demand, and with none, so are all that are in the cache.",
            show_default=False,
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Clients must send this key. May be repeated. By default, ${API_KEY_VARIABLE}.",
            allow_from_autoenv=False,  # The variable is one key, even if it has spaces.
        ),
    ] = None,
) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a chat page at /."""
    checks.integer("port", port, 0, 65535)
    keys = api_keys(api_key)

    # Imported here to keep them out of the start-up of the other commands.
    from qspec_llm.server.run import bind, run_server

    for package in ("qspec_llm.server", "qspec_llm.cluster"):
        logging.getLogger(package).setLevel(logging.INFO)
    names = list(dict.fromkeys(models or ()))
    # The port is taken before any loading, so that one which is in use fails at once.
    with bind(host, port) as listener, ExitStack() as stack:
        if len(names) == 1:
            for name in (name for name, value in vars(pool).items() if value is not None):
                flag = name.replace("_", "-")
                log.warning("--%s has no effect, since a single model is never unloaded", flag)
            service = open_service(names[0], options, server, cluster, listener.getsockname())
            open_pool = stack.enter_context(service)
        elif cluster.replicas is not None:
            raise InputError("--replicas fits only one model, so name exactly one, or leave it out")
        else:
            from qspec_llm.server.on_demand import OnDemand

            open_pool = OnDemand(names, options, server, pool).open_pool
        run_server(open_pool, listener, keys, server)


@contextmanager
def open_service(
    model: str,
    options: EngineOptions,
    server: ServerOptions,
    cluster: ClusterOptions,
    place: tuple[str, int],
) -> Iterator[Callable[[], "ModelPool"]]:
    """Loads one model, and yields a function that opens its pool on a running event loop.

    `place` tells this run from the others on this machine, as an address and a port do.
    """
    from qspec_llm.server.catalog import OneModel
    from qspec_llm.server.local import open_local
    from qspec_llm.server.pool import ModelPool

    if cluster.replicas is None:
        loading = open_local(model, options, server)
    else:
        with ray_extra():
            from qspec_llm.cluster.serving import on_replicas
        loading = on_replicas(model, options, server, cluster, place)
    with loading as (served, open_host):
        yield lambda: ModelPool(OneModel(served, open_host))
