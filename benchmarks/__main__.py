"""Runs one case and prints its tables: python -m benchmarks CASE [OPTIONS] [--write]

--write also puts the tables in the docs, with the command and the processor, if a page has their
markers. With --write=LABEL, the markers are those whose names end in -LABEL. --help after a case
gives its options. A size such as 135M means that SmolLM2-Instruct model. A case uses every core
that it may, so choose cores with taskset, and kernels with QSPEC_ISA.
DATA is a folder laid out as for `qspec eval`, plus mt_bench/question.jsonl.
"""

import functools
import importlib
import os
import shlex
import sys

import typer

from benchmarks import tables

MODULES = {
    "speculation": ("drafts", "drafts-batches", "drafts-fixed", "drafts-long", "first-token"),
    "prediction": ("prediction",),
    "mtp": ("mtp",),
    "dspark": ("dspark",),
    "recording": ("record-planner",),
    "passes": ("pass-rows", "bandwidth", "int8-cache"),
    "output_head": ("head-shapes", "head-cut"),
    "peers": ("peers", "peer-shapes", "imported"),
    "gguf_types": ("gguf-types", "gguf-start-up"),
    "quality": ("perplexity", "planes", "precisions"),
    "quantizing": ("quantize-cost", "quantize-speed"),
    "footprint": ("start-up", "memory"),
    "library": ("library",),
    "downloads": ("downloads",),
    "disk_cache": ("disk-cache",),
    "jobs": ("file-jobs",),
    "verifying": ("verify-speed",),
    "labelling": ("probabilities", "confidence", "table-jobs"),
    "server": ("server-speed", "second-client", "ollama-speed"),
    "on_demand": ("switching", "switching-memory", "two-at-once"),
    "soak": ("soak",),
    "tool_loop": ("tool-loop",),
    "scaling": ("scaling",),
    "cluster": ("cluster",),
    "page": ("page",),
    "released": ("released", "released-avx2", "kernel-sets"),
}
"""The cases of each module. Only the one that runs is imported, so that this process stays small:
a child's peak memory starts from its parent's."""
CASES = {case: module for module, cases in MODULES.items() for case in cases}


def find(name):
    module = importlib.import_module(f"benchmarks.cases.{CASES[name]}")
    return getattr(module, name.replace("-", "_"))


def main(arguments):
    if not arguments or arguments[0] not in CASES:
        print(__doc__)
        for name in CASES:
            print(f"{name:<18}{find(name).__doc__.splitlines()[0]}")
        sys.exit(0 if arguments in ([], ["--help"]) else f"\nThere is no case {arguments[0]}.")
    writes = [argument for argument in arguments if argument.partition("=")[0] == "--write"]
    name, *options = (argument for argument in arguments if argument not in writes)
    case, program = find(name), f"python -m benchmarks {name}"
    setting = f"QSPEC_ISA={kernels}" if (kernels := os.environ.get("QSPEC_ISA")) else ""

    @functools.wraps(case)
    def run(**values):
        made = tables.show(case(**values))
        for write in writes:
            shown = ["DATA" if o == str(values.get("data")) else o for o in options]
            command = f"{setting} {program} {shlex.join(shown)}".strip()
            tables.write_docs(made, command, write.partition("=")[2])

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(run)
    app(options, prog_name=program)


if __name__ == "__main__":
    main(sys.argv[1:])
