"""The report of `qspec info`."""

import platform
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from qspec_llm.api.footprint import weight_format
from qspec_llm.api.loading import find_entry, locate, read_config
from qspec_llm.backends.cpu import backend as cpu
from qspec_llm.backends.cuda.driver import CudaError, find_gpu
from qspec_llm.checkpoint.native.reader import checking, read_description
from qspec_llm.checkpoint.store.cache import ModelCache
from qspec_llm.core import checks, machine
from qspec_llm.core.model_ref import ModelRef
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.planes import too_few_bits
from qspec_llm.core.program import Program
from qspec_llm.core.rows import PAGE_TOKENS, pages_for
from qspec_llm.core.terminal import size_text
from qspec_llm.models import build_program


def info_report(
    model: str | None, options: EngineOptions, batch: int, context: int | None
) -> dict[str, dict[str, Any]]:
    checks.integer("--batch", batch, 1, 2**16)
    report = {"machine": _machine()}
    if model is not None:
        program, report["model"] = _model(model, options)
        context = program.max_positions if context is None else context
        checks.integer("--context", context, 1, program.max_positions)
        report["memory"] = _memory(program, report["model"], options, batch, context)
    return report


def _machine() -> dict[str, Any]:
    return {
        "qspec": metadata.version("qspec-llm"),
        "processor": platform.machine(),
        "kernels": cpu.chosen_instruction_set(),
        "kernels_available": cpu.instruction_sets(),
        "threads": machine.usable_cores(),
        "free_memory_bytes": machine.free_memory(),
        **_gpu(),
        "cache_folder": str(ModelCache().folder),
    }


def _gpu() -> dict[str, Any]:
    try:
        gpu = find_gpu()
    except CudaError as error:
        return {"gpu": f"none: {error}"}
    return {"gpu": str(gpu), "gpu_memory_bytes": gpu.memory}


def _model(model: str, options: EngineOptions) -> tuple[Program, dict[str, Any]]:
    if entry := find_entry(options.model_ref(model)):
        with checking(path := entry.path, entry.advice):
            read_description(path)
    else:
        path = locate(ModelRef(model, options.revision))
    config = read_config(str(path))
    program = build_program(config).with_cache_bits(options.cache_bits)
    on_disk = sum(table.shape[0] * table.width for table in program.ngram_tables)
    return program, {
        "name": model,
        "architecture": config["model_type"],
        "parameters": sum(rows * columns for rows, columns in program.matrices().values()),
        **({"parameters_on_disk": on_disk} if on_disk else {}),
        "layers": program.layers,
        "max_model_len": program.max_positions,
        **weight_format(path, config, program),
        "kv_bytes_per_token": program.kv_bytes_per_token,
        "kv_bytes_at_max_model_len": program.cache_bytes(program.max_positions),
    }


def _memory(
    program: Program, model: Mapping[str, Any], options: EngineOptions, batch: int, context: int
) -> dict[str, Any]:
    weights = model["weight_bytes"]
    if options.planes == 2:
        weights += model.get("second_plane_bytes", 0)
        if "second_plane_bytes" not in model and weights < model["parameters"]:
            raise too_few_bits(f"{model['name']} has fewer than 8 bits for each weight")
    cache = batch * program.cache_bytes(pages_for(context) * PAGE_TOKENS)
    return {
        "precision": options.precision,
        "kv_cache_dtype": options.kv_cache_dtype,
        "batch": batch,
        "context": context,
        "weight_bytes": weights,
        "kv_cache_bytes": cache,
        "total_bytes": weights + cache,
        "fits_in_free_memory": weights + cache <= machine.free_memory(),
    }


def as_text(report: Mapping[str, Mapping[str, Any]]) -> str:
    lines = []
    for section, facts in report.items():
        lines.append(section.capitalize())
        for name, value in facts.items():
            if "bytes" in name:
                value = size_text(value)
            elif isinstance(value, bool):
                value = "yes" if value else "no"
            elif name == "parameters":
                value = f"{value:,}"
            elif isinstance(value, dict):
                value = ", ".join(f"{count} {kind}" for kind, count in value.items())
            elif isinstance(value, list):
                value = ", ".join(map(str, value))
            label = name.replace("_bytes", "").replace("_", " ")
            lines.append(f"  {label:<22}{'not made yet' if value is None else value}")
    return "\n".join(lines)
