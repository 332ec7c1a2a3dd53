"""The command that shows what a server has loaded, and how fast it runs."""

import json
import sys
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from qspec_llm.cli.flags import Json
from qspec_llm.core.terminal import say, show, size_text, table_text
from qspec_llm.server.options import API_KEY_VARIABLE, api_keys

USUAL_URL = "http://127.0.0.1:8000"
TITLES = ("MODEL", "SIZE", "DEVICE", "CONTEXT", "RUNNING", "WAITING")
SPEED_TITLES = ("PREFILL/S", "DECODE/S", "ACCEPTANCE")


def ps(
    url: Annotated[str, typer.Option(help="The server's address.")] = USUAL_URL,
    api_key: Annotated[
        str | None, typer.Option(help=f"The server's key. By default, ${API_KEY_VARIABLE}.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what a server has loaded, and how fast it runs."""
    rows = _loaded_models(url, api_key and api_keys([api_key])[0])
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        show(table_text([[*TITLES, *SPEED_TITLES, "UNLOADS"], *map(_cells, rows)]), sys.stdout)
    else:
        say(f"The server at {url} has no model loaded; a request loads the one that it names")


def _loaded_models(url: str, key: str | None) -> list[dict[str, Any]]:
    from prometheus_client.parser import text_string_to_metric_families

    from qspec_llm.bench.load import Endpoint
    from qspec_llm.server.metrics import PREFIX

    endpoint, metrics = Endpoint(url, key), defaultdict[str, dict[str, float]](dict)
    with endpoint.open("/metrics") as response:
        for family in text_string_to_metric_families(response.read().decode()):
            for sample in family.samples:
                name = sample.name.removeprefix(PREFIX)
                metrics[sample.labels.get("model_name", "")][name] = sample.value
    with endpoint.open("/api/ps") as response:
        rows, digests = [], set()
        for entry in json.load(response)["models"]:
            # A model may have several names, and its metrics have only the first.
            if entry["name"] in metrics or entry["digest"] not in digests:
                rows.append(_row(entry, defaultdict(float, metrics.get(entry["name"], {}))))
            digests.add(entry["digest"])
    return rows


def _row(entry: Mapping[str, Any], metrics: Mapping[str, float]) -> dict[str, Any]:
    """The speeds are those that one request has seen, on average since the server started."""

    def ratio(amount: float, name: str) -> float | None:
        return amount / metrics[name] if metrics[name] else None

    prefilled = metrics["prefix_cache_queries_total"] - metrics["prefix_cache_hits_total"]
    decoded = metrics["generation_tokens_total"] - metrics["time_to_first_token_seconds_count"]
    accepted = metrics["spec_decode_num_accepted_tokens_total"]
    stays = datetime.fromisoformat(entry["expires_at"]).year == datetime.max.year
    return {
        "model": entry["name"],
        "size_bytes": entry["size"],
        "device": ("gpu" if entry["size_vram"] else "cpu") if entry["size"] else None,
        "context": entry["context_length"],
        "running": int(metrics["num_requests_running"]),
        "waiting": int(metrics["num_requests_waiting"]),
        "prefill_tokens_per_second": ratio(prefilled, "time_to_first_token_seconds_sum"),
        "decode_tokens_per_second": ratio(decoded, "inter_token_latency_seconds_sum"),
        "acceptance_rate": ratio(accepted, "spec_decode_num_draft_tokens_total"),
        "expires_at": None if stays else entry["expires_at"],
    }


def _cells(row: Mapping[str, Any]) -> list[str]:
    def figure(name: str, form: str) -> str:
        return "-" if row[name] is None else format(row[name], form)

    unloads = "-"
    if row["expires_at"]:
        left = datetime.fromisoformat(row["expires_at"]) - datetime.now(UTC)
        unloads = f"in {max(left.total_seconds(), 0):,.0f} s"
    return [
        row["model"],
        size_text(row["size_bytes"]) if row["size_bytes"] else "-",
        figure("device", ""),
        *(figure(name, ",") for name in ("context", "running", "waiting")),
        figure("prefill_tokens_per_second", ",.1f"),
        figure("decode_tokens_per_second", ",.1f"),
        figure("acceptance_rate", ".0%"),
        unloads,
    ]
