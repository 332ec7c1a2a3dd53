"""Builds driver.cpp, and stands in for `_native.Model` by talking to it."""

import functools
import platform
import subprocess
from pathlib import Path

import numpy as np
from filelock import FileLock
from helpers.support import program

from qspec_llm.backends.cpu.backend import instruction_sets
from qspec_llm.core import machine
from qspec_llm.core.ops import Buffer

ROOT = Path(__file__).parents[3]
VNNI_AS_AVX512 = {"avx512", "avxvnni"} & set(instruction_sets()) == {"avx512"}
"""Whether the AVX-VNNI kernels can run here only in AVX-512's encoding of their instructions."""
EMULATED_AMX = "avx512" in instruction_sets() and "amx" not in instruction_sets()
"""Whether the AMX kernels can run here only with their instructions in plain C++ (amx.h)."""
SANITIZE = (
    "-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS "
    "-Og --param=asan-instrumentation-with-call-threshold=0"  # These halve the time to compile.
)


@functools.cache
def command(kind):
    """What runs the "sanitized" or the "arm" build, or the portable kernels at all "widths"."""
    # The installed and the Arm build use what only Linux has, so this one takes the other side.
    runner, settings = [], [f"-DCMAKE_CXX_FLAGS={SANITIZE}", "-DQSPEC_POSIX_ONLY=ON"]
    settings.append(f"-DQSPEC_VNNI_AS_AVX512={'ON' if VNNI_AS_AVX512 else 'OFF'}")
    settings.append("-DQSPEC_EMULATE_AMX=ON")  # Only Linux's own call grants the real unit.
    if kind == "arm":
        runner = [program("qemu-aarch64"), "-cpu", "neoverse-n1"]
        settings = [
            "-DCMAKE_SYSTEM_NAME=Linux",
            "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
            f"-DCMAKE_CXX_COMPILER={program('aarch64-linux-gnu-g++')}",
            "-DCMAKE_EXE_LINKER_FLAGS=-static",
            "-DCMAKE_BUILD_TYPE=Release",
        ]
    if kind == "widths":
        settings = ["-DQSPEC_EVERY_WIDTH=ON", "-DCMAKE_CXX_FLAGS=-O1"]
    folder = ROOT / "build" / f"{kind}-on-{platform.machine()}"
    with FileLock(f"{folder}.lock"):  # Each of pytest's workers comes here.
        for step in (
            ["-S", ROOT, "-B", folder, *settings],
            ["--build", folder, "-j", str(machine.usable_cores())],
        ):
            built = subprocess.run([program("cmake"), *step], capture_output=True, text=True)
            assert built.returncode == 0, built.stdout + built.stderr
    return [*runner, folder / "driver"]


class DrivenModel:
    def __init__(self, kind, isa, threads, widths, eps):
        self.process = subprocess.Popen(
            command(kind), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.vocab = widths[Buffer.LOGITS]
        self.send(isa, threads, widths, eps)

    def close(self):
        self.process.communicate(timeout=60)
        assert self.process.returncode == 0

    def __getattr__(self, name):
        return functools.partial(self.call, name)

    def call(self, name, *arguments):
        self.send(name, *arguments)
        return int(self.receive(np.int32)[0]) if name.startswith("define") else None

    def weight_bytes(self):
        return 0

    second_plane_bytes = weight_bytes

    def define_weights(self, runs, *rest):
        fields = [field for *numbers, arrays in runs for field in (*numbers, *arrays)]
        return self.call("define_weights", len(runs), *fields, *rest)

    def hidden_states(self):
        return self.last_hidden_states

    def logits(self, *arguments):
        return self.run_pass(*arguments, choosing=False)[0]

    def run(self, *arguments):
        return self.run_pass(*arguments, choosing=True)[1], 0.0

    def run_pass(self, segments, bits, first_plane, choosing):
        self.send("pass", bits, first_plane, choosing, len(segments))
        for s in segments:
            o = s.sampling
            self.send(s.tokens, s.pages, s.window_pages, s.targets, s.history, s.hints, o.banned)
            self.send(s.masks, s.blocks, s.shortlist, s.input_hidden_states)
            self.send(s.state, s.committed, s.restore, s.output_hidden_states, s.drafting)
            self.send(len(s.saves), *(field for save in s.saves for field in save))
            self.send(0 if s.scores is None else s.scores.size, s.start, s.outputs, s.logprobs)
            self.send(s.prompt_logprobs, s.tail, o.top_k, o.prompt_length, o.banned_until)
            self.send(o.id_limit)
            self.send(*map(float, (o.temperature, o.top_p, o.min_p, o.presence_penalty)))
            self.send(float(o.frequency_penalty), float(o.repetition_penalty))
            self.send(np.array([o.stream], np.uint64), len(o.logit_bias))
            self.send(*(field for token, bias in o.logit_bias for field in (token, float(bias))))
        logits = self.receive().reshape(-1, self.vocab)
        self.last_hidden_states = self.receive()
        for s in segments:
            if (scores := self.receive()).size:
                s.scores.flat = scores
        choices = []
        for _ in range(sum(s.outputs for s in segments) if choosing else 0):
            token, margin, logprob, rank, *top = self.receive().tolist()
            pairs = list(zip(map(int, top[::2]), top[1::2], strict=True))
            choices.append((int(token), margin, logprob, pairs, int(rank)))
        return logits, choices

    def send(self, *values):
        for value in values:
            if isinstance(value, str):
                data = value.encode()
            elif isinstance(value, np.ndarray):
                data = value.tobytes()
            else:
                kind = np.float32 if isinstance(value, float) else np.int64
                listed = value is None or hasattr(value, "__len__")
                data = np.array(value or (), np.int32) if listed else np.array(value, kind)
                data = data.tobytes()
            self.process.stdin.write(len(data).to_bytes(8, "little") + data)

    def receive(self, dtype=np.float32):
        self.process.stdin.flush()
        size = self.process.stdout.read(8)
        assert size, "the driver died; its report is on stderr"
        return np.frombuffer(self.process.stdout.read(int.from_bytes(size, "little")), dtype)
