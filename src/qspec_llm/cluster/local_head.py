"""The Ray that a command starts for itself: one node on loopback, with only what replicas need."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray._common.network_utils import get_localhost_ip
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.resource_isolation_config import ResourceIsolationConfig

OBJECT_STORE_BYTES = 256 << 20
"""Only text passes through it. Ray's default is 30% of the memory."""
FRUGAL = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
}
"""With no dashboard, no one reads what Ray records of itself, and the engines need the cores."""


class _Head(Node):
    def start_api_server(self, **_: Any) -> None:
        """No setting leaves this process out. Even with the dashboard and usage reports off, it
        asks three cloud metadata services where it is."""


@contextmanager
def local_head(cores: int) -> Iterator[str]:
    """Yields its address. Its processes end with this one, even if that is killed."""
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    ensure_token_if_auth_enabled(create_token_if_missing=True)
    settings = RayParams(
        node_ip_address=get_localhost_ip(),  # With any other, Ray listens on all interfaces.
        num_cpus=cores,
        resources={"TPU": 0},  # Or it may ask a metadata service for their name.
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
    )
    head: Node = _Head(settings, head=True, shutdown_at_exit=False, ray_init_cluster=True)
    try:
        yield head.gcs_address
    finally:
        head.destroy_external_storage()
        head.kill_all_processes(check_alive=False, allow_graceful=True)
