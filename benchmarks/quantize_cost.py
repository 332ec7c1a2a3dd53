"""The time, peak memory and output size of `qspec quantize`.

    python benchmarks/quantize_cost.py MODEL [--keep DIR] [options of qspec quantize]
    python benchmarks/quantize_cost.py config.json --tokenizer MODEL [--layers N] [...]

A bare config.json stands for a model of that shape with random 16-bit weights, which is first
written to the temporary folder, and borrows the tokenizer of MODEL.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from qspec_llm.api.loading import open_model
from qspec_llm.core.matrix import bfloat16
from qspec_llm.models import build_program


def write_random_model(config: dict, tokenizer: str, folder: Path) -> None:
    program, random = build_program(config), np.random.default_rng(0)
    # Each row is a random stretch of one long draw, which is far quicker than drawing them all.
    pool = (0.02 * random.standard_normal(1 << 24, np.float32)).astype(bfloat16())
    norms = {name: np.ones(length, bfloat16()) for name, length in program.vectors().items()}
    save_file(norms, folder / "norms.safetensors")
    index = dict.fromkeys(norms, "norms.safetensors")
    for name, (rows, columns) in program.matrices().items():
        starts = random.choice(len(pool) - columns, rows, replace=False)
        weights = np.lib.stride_tricks.sliding_window_view(pool, columns)[starts]
        index[f"{name}.weight"] = f"{name}.safetensors"
        save_file({f"{name}.weight": weights}, folder / f"{name}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_bytes(open_model(tokenizer).text.tokenizer_json.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--keep", type=Path, help="where to leave the checkpoint")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="of a random model, in place of the config's")
    args, options = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as scratch:
        model, output = args.model, args.keep or Path(scratch, "checkpoint")
        if model.endswith(".json"):
            config = json.loads(Path(model).read_text())
            config["num_hidden_layers"] = args.layers or config["num_hidden_layers"]
            # In a process of its own, because a child's peak starts from its parent's.
            writer = multiprocessing.Process(
                target=write_random_model, args=(config, args.tokenizer, Path(model := scratch))
            )
            writer.start()
            writer.join()
        command = [sys.executable, "-m", "qspec_llm", "quantize", model, "-o", output, *options]
        start = time.perf_counter()
        with subprocess.Popen(command) as child:
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit("quantizing failed")
        size = sum(path.stat().st_size for path in output.iterdir())
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{' '.join(sys.argv[1:])}: {seconds:.0f} s, peak {peak / 1e9:.2f} GB, {size:,} bytes")


if __name__ == "__main__":
    main()
