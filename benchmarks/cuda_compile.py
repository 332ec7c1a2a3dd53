"""Compiles the CUDA kernels for cards that need not be present, and prints what ptxas made.

By default, every kernel of a small model that has each linear format. With a config, the kernels
of that model's shapes. It fails if a kernel outgrows a card's shared memory, if a product or
attention misses the tensor cores, or if the INT4 kernel's threads are not laid out as it assumes.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter

import numpy as np
import torch
import triton
from cuda_setup import header, numbers, row
from triton.backends.compiler import GPUTarget

from qspec_llm.api.loading import read_config
from qspec_llm.backends.cuda.backend import CudaBackend
from qspec_llm.backends.cuda.device import Interpreter
from qspec_llm.backends.cuda.driver import Card
from qspec_llm.backends.cuda.self_check import LastLayer
from qspec_llm.backends.cuda.stages import Stage
from qspec_llm.backends.cuda.tables import Selection
from qspec_llm.checkpoint.random_weights import RandomWeights
from qspec_llm.core.matrix import Matrix, Run, bfloat16
from qspec_llm.core.options import EngineOptions
from qspec_llm.models import build_program

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
"""The most that one program may take."""
SMALL = {
    "model_type": "qwen3",
    "vocab_size": 403,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 96,
    "attention_bias": True,
}


class EveryFormat(RandomWeights):
    def matrix(self, name, shape):
        outputs, inputs = shape

        def run(columns, bits, group, kind=np.float16, offsets=False):
            scales = np.ones((outputs, columns // group), kind)
            codes = np.zeros((outputs, columns * bits // 8), np.uint8)
            return Run(bits, codes, scales, scales if offsets else None)

        if "o_proj" in name:
            order = np.arange(inputs, dtype=np.int32)
            return Matrix((run(inputs - 64, 4, 128), run(64, 8, 64)), order)
        if "gate_proj" in name:
            return Matrix((run(inputs, 4, 32, np.float32, offsets=True),))
        if "down_proj" in name:
            return Matrix((Run(16, np.zeros(shape, bfloat16())),))
        return super().matrix(name, shape)


class AbsentCard:
    """As much of Triton's driver as compiling needs."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def launches(program, weights, capability, rows, widths):
    device = Interpreter(Card(f"sm_{capability}", capability, 132, 16 << 30))
    device.int4 = capability < 90
    layer = LastLayer(program, weights)
    options = EngineOptions(max_model_len=256, max_num_batched_tokens=max(rows))
    backend = CudaBackend(device, layer.program, layer, options)
    backend.allocate_cache(1)
    stages = backend.stages
    for count in rows:
        for bits in widths:
            yield from stages.launches(Stage("body", count, bits, scores=True))
            yield from stages.launches(Stage("head", count, bits))
    yield from stages.launches(Stage("draws", 1, rules=True, logprobs=True))
    yield stages.select(Selection(torch.zeros(1, dtype=torch.int32), 0, 1, 1))


def inspect(kernel):
    """Registers, bytes of stack, and tensor-core instructions by name."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    found = re.findall(r"\b(wgmma|mma|tcgen05\.mma)\.\S*?\.(s4|s8|f16|tf32)\b", kernel.asm["ptx"])
    return registers, stack, sorted({" ".join(pair) for pair in found})


def faults(name, launch, kernel, instructions, capability):
    if kernel.metadata.shared > 1024 * SHARED_KIB[capability]:
        yield f"needs {kernel.metadata.shared} bytes of shared memory"
    if name in ("product", "attend") and not instructions:
        yield "does not use the tensor cores"
    if name == "product_int4":
        text = kernel.asm["ttgir"]
        used = set(re.findall(r"m16n8k64.*-> tensor<\d+xi32, (#\w+)>", text))
        plain = f"sizePerThread = [1], threadsPerWarp = [32], warpsPerCTA = [{launch.warps}]"
        if not used or any(f"{layout} = #ttg.blocked<{{{plain}" not in text for layout in used):
            yield "does not have one element in each thread, in order"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", help="a model's config.json")
    parser.add_argument("--sm", type=numbers, default=[80, 89, 90])
    parser.add_argument("--rows", type=numbers, default=[1, 32, 64, 512])
    parser.add_argument("--bits", type=numbers, default=[16, 8, 4])
    parser.add_argument("--only", help="a pattern that kernels' names must match")
    parser.add_argument("--most", type=int, help="variants of each kernel, for each card")
    arguments = parser.parse_args()
    program = build_program(read_config(arguments.config) if arguments.config else SMALL)
    weights = (RandomWeights if arguments.config else EveryFormat)(program.vocab)

    header("Card", "Kernel", "Variants", "Registers", "Stack bytes", "Shared KiB", "Tensor cores")
    failures = []
    for capability in arguments.sm:
        triton.runtime.driver.set_active(AbsentCard(capability))
        found, seen, counts = {}, set(), Counter()
        for launch in launches(program, weights, capability, arguments.rows, arguments.bits):
            name = launch.kernel.__name__
            if not re.search(arguments.only or "", name) or counts[name] == arguments.most:
                continue
            kernel = launch.kernel.warmup(grid=launch.grid, **launch.keywords)
            if kernel.hash not in seen:
                seen.add(kernel.hash)
                counts[name] += 1
                registers, stack, instructions = inspect(kernel)
                sizes = (registers, stack, -(-kernel.metadata.shared // 1024))
                found.setdefault(name, []).append((*sizes, instructions))
                for fault in faults(name, launch, kernel, instructions, capability):
                    failures.append(f"sm_{capability}: {name} {fault}")
        for name, variants in found.items():
            *sizes, instructions = zip(*variants, strict=True)
            used = ", ".join(sorted({each for listed in instructions for each in listed}))
            row(f"sm_{capability}", name, len(variants), *map(max, sizes), used)
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
