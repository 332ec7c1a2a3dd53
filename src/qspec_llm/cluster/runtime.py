"""Joins a Ray cluster, or runs one that reaches nothing but this machine."""

import ipaddress
import logging
import os
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import DEFAULT, patch
from urllib.parse import urlsplit

import grpc
import ray
from ray._private import ray_constants
from ray._private.grpc_utils import init_grpc_channel
from ray._private.node import Node

from qspec_llm.core import machine
from qspec_llm.core.errors import InputError

CONNECT_SECONDS = 4
OBJECT_STORE_BYTES = 256 << 20
"""Only text passes through it. Ray's default is 30% of the memory."""
LEFT_OUT = ("start_api_server", "start_monitor", "start_log_monitor")
"""Processes that no option turns off. The first asks three cloud metadata services where it is,
even with the dashboard and usage reports off. The others would only take time from the engines."""
FRUGAL = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
}
"""With no dashboard, no one reads what Ray records of itself, and the engines need the cores."""


@contextmanager
def connected(address: str | None, cores: int | None = None) -> Iterator[None]:
    """With no address, starts a Ray that has `cores`, by default all, and stops it afterwards."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray then calls this machine 127.0.0.1, and does not look for its route to the internet.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    on_sigterm = signal.getsignal(signal.SIGTERM)
    quiet = {"logging_level": logging.CRITICAL, "log_to_driver": False}
    try:
        if address is None:
            _start(cores or machine.usable_cores(), quiet)
        else:
            _join(address, quiet)
        signal.signal(signal.SIGTERM, on_sigterm)
        yield
    finally:
        ray.shutdown()


def keep_replica_on_loopback() -> None:
    """Serve gives each replica a port on all interfaces, even in a Ray that is on loopback."""
    from ray.serve._private import replica

    address = ray.util.get_node_ip_address()
    if ipaddress.ip_address(address).is_loopback:
        module: Any = replica
        listen = module.add_port_to_grpc_server
        local = f"[{address}]:0" if ":" in address else f"{address}:0"
        module.add_port_to_grpc_server = lambda server, _: listen(server, local)


def last_cause(error: BaseException | str) -> str:
    """Ray's messages hold whole tracebacks."""
    ours = re.findall(r"^qspec_llm\.errors\.\w+: (.*)", str(error), re.MULTILINE)
    return str((ours or str(error).strip().splitlines() or [repr(error)])[-1])


def _start(cores: int, options: dict[str, Any]) -> None:
    os.environ.update(FRUGAL | dict(os.environ))
    with patch.multiple(Node, **dict.fromkeys(LEFT_OUT, DEFAULT)):
        ray.init(
            "local",
            num_cpus=cores,
            resources={"TPU": 0},  # Or it may ask a metadata service for their name.
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            **options,
        )


def _join(address: str, options: dict[str, Any]) -> None:
    try:
        if address != "auto":
            _knock(address)
        with patch.object(ray_constants, "NUM_REDIS_GET_RETRIES", 1):
            ray.init(address, **options)
    except (OSError, RuntimeError, UnicodeError, ray.exceptions.RayError) as error:
        cause = last_cause(error.__cause__ or error)
        raise InputError(f"cannot join the Ray cluster at {address}: {cause}") from None


def _knock(address: str) -> None:
    """Left to itself, Ray would keep trying for minutes."""
    socket.create_connection(_host_and_port(address), CONNECT_SECONDS).close()
    with init_grpc_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            grpc.channel_ready_future(channel).result(CONNECT_SECONDS)
        except grpc.FutureTimeoutError:
            raise ConnectionError("what listens there does not answer as Ray's head does") from None


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(
        f"the Ray address must be auto or the head's HOST:PORT, got {address!r:.80}; "
        "run the command on one of the cluster's machines"
    )
