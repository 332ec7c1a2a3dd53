"""What `qspec quantize` costs."""

import json
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.models import hub_id, write_random_model
from benchmarks.processes import QSPEC, call, run
from benchmarks.tables import Table
from benchmarks.turns import listed

MODELS = (
    "135M,360M,ibm-granite/granite-3.1-1b-a400m-instruct,1.7B --planes 2,HuggingFaceTB/SmolLM3-3B"
)


def quantize_cost(models: str = MODELS, layers: int = 1):
    """Measures the time and peak memory of `qspec quantize`.

    Each model may be followed by flags of that command. A config.json stands for a model of that
    shape with random weights and LAYERS layers.
    """
    yield Table("quantize-cost", "Model", "Options", "Time", "Processor time", "Peak memory")
    for name, *flags in map(shlex.split, listed(models)):
        with tempfile.TemporaryDirectory() as folder:
            model, label = hub_id(name), Path(name).name
            if name.endswith(".json"):
                config = json.loads(Path(name).read_text()) | {"num_hidden_layers": layers}
                call(write_random_model, config, model := Path(folder, "source"))
                label = f"{Path(name).stem}'s shape, random, layers: {layers}"
            done = run(*QSPEC, "quantize", model, "-o", Path(folder, "checkpoint"), *flags)
        options = f"`{shlex.join(flags)}`" if flags else ""
        times = f"{done.seconds:.0f} s", f"{done.processor_seconds:.0f} s"
        yield label, options, *times, f"{done.peak_bytes / 1e9:.2f} GB"


def write_first_layers(model, layers, folder):
    """Copies a model in one safetensors file, with only its first layers."""
    import ml_dtypes  # noqa: F401 (It teaches NumPy bfloat16.)
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open
    from safetensors.numpy import save_file

    Path(folder).mkdir()
    with safe_open(hf_hub_download(model, "model.safetensors"), "numpy") as file:
        later = tuple(f"model.layers.{number}." for number in range(layers, 1000))
        kept = {n: file.get_tensor(n) for n in file.keys() if not n.startswith(later)}  # noqa: SIM118
    save_file(kept, Path(folder, "model.safetensors"))
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    Path(folder, "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(model, name), Path(folder, name))


def quantize_speed(python: Path, model: str = "1.7B", layers: int = 3, cores: str = "1,2"):
    """Quantizes on each number of CORES, and then in another checkout's Python on the last of them.

    It takes only the first LAYERS layers, or with 0 all. It needs Linux's taskset, and fails if the
    number of cores changes the checkpoint.
    """
    titles = "Cores", "Time", "Processor time", "Peak memory", "Speed over the other"
    work = f"{model}, first {layers} layers" if layers else model
    yield Table("quantize-speed", work, *titles)
    counts, usable = listed(cores, int), sorted(os.sched_getaffinity(0))
    sides = [*((sys.executable, count) for count in counts), (python, counts[-1])]
    with tempfile.TemporaryDirectory() as folder:
        source, runs, checksums = hub_id(model), [], []
        if layers:
            call(write_first_layers, source, layers, source := Path(folder, "source"))
        for program, count in sides:
            pinned, output = ",".join(map(str, usable[:count])), Path(folder, "checkpoint")
            command = "-P", "-m", "qspec_llm", "quantize", source, "-o", output
            # BLAS may use every core, whatever the shell has told it.
            cores_given = "taskset", "-c", pinned, "env", f"OPENBLAS_NUM_THREADS={count}"
            runs.append(run(*cores_given, program, *command))
            checksums.append(json.loads((output / "qspec.json").read_text())["checksums"])
            shutil.rmtree(output)
    labels = [*["This checkout"] * len(counts), "The other"]
    for label, (_, count), done in zip(labels, sides, runs, strict=True):
        times = f"{done.seconds:.1f} s", f"{done.processor_seconds:.1f} s"
        speed = f"{runs[-1].seconds / done.seconds:.2f}x"
        yield label, count, *times, f"{done.peak_bytes / 1e9:.2f} GB", speed
    if any(each != checksums[0] for each in checksums[:-1]):
        raise SystemExit("FAILED: the number of cores changed the checkpoint")
