import json
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from qspec_llm import machine
from qspec_llm.backends import cpu
from qspec_llm.checkpoint.reader import is_checkpoint, read_description
from qspec_llm.cli.flags import Json
from qspec_llm.loading import cache_folder, cached_checkpoint, read_config
from qspec_llm.models import build_program
from qspec_llm.program import Program


def info(
    model: Annotated[
        str | None, typer.Argument(help="A hub id, a folder or a config.json.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="Of a hub model.")] = None,
    as_json: Json = False,
) -> None:
    """Show the machine, the kernels chosen, and a model's format and memory needs."""
    report = {"machine": _machine()}
    if model is not None:
        report["model"] = _model(model, revision)
    print(json.dumps(report, indent=2) if as_json else _as_text(report))


def _machine() -> dict[str, Any]:
    return {
        "qspec": metadata.version("qspec-llm"),
        "processor": platform.machine(),
        "kernels": cpu.chosen_instruction_set(),
        "kernels_available": cpu.instruction_sets(),
        "threads": machine.usable_cores(),
        "free_memory_bytes": machine.free_memory(),
        "cache_folder": str(cache_folder()),
    }


def _model(model: str, revision: str | None) -> dict[str, Any]:
    folders = (cached_checkpoint(model, revision), Path(model).expanduser())
    folder = next((folder for folder in folders if is_checkpoint(folder)), None)
    description = read_description(folder) if folder else None
    config = description["config"] if description else read_config(model, revision)
    program = build_program(config)
    report = {
        "name": model,
        "architecture": config["model_type"],
        "parameters": sum(rows * columns for rows, columns in program.matrices().values()),
        "layers": program.layers,
        "max_model_len": program.max_positions,
    }
    if folder and description:
        report |= {
            "checkpoint": str(folder),
            "format_version": description["version"],
            "fingerprint": description["fingerprint"],
            **description["quantization"],
            "weight_bytes": sum(p.stat().st_size for p in folder.glob("weights-*.safetensors")),
        }
    else:
        report |= {"checkpoint": None, "weight_bytes": _default_weight_bytes(program)}
    return report | {
        "kv_bytes_per_token": program.kv_bytes_per_token,
        "kv_bytes_at_max_model_len": program.kv_bytes_per_token * program.max_positions,
    }


def _default_weight_bytes(program: Program) -> int:
    """4 bits a weight, or 8 in the embedding and head, and a 16-bit scale for each 64."""
    shapes = program.matrices().values()
    return sum(n * k * (66 if n == program.vocab else 34) // 64 for n, k in shapes)


def _as_text(report: Mapping[str, Mapping[str, Any]]) -> str:
    lines = []
    for section, facts in report.items():
        lines.append(section.capitalize())
        for name, value in facts.items():
            if "bytes" in name:
                value = f"{value / 1e6:,.1f} MB" if value >= 1e6 else f"{value / 1e3:.1f} kB"
            elif isinstance(value, list):
                value = ", ".join(value)
            label = name.replace("_bytes", "").replace("_", " ")
            lines.append(f"  {label:<22}{'not made yet' if value is None else value}")
    return "\n".join(lines)
