"""OpenVINO GenAI as a side of peers.py. It has an environment of its own, which runs this file:

    python -m venv ov
    ov/bin/pip install openvino-genai optimum-intel nncf
    ov/bin/pip uninstall -y openvino-telemetry torchvision

Importing OpenVINO sends usage data unless it is told not to, so every process here is told.
"""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
GROUPS = {"135M": 64, "360M": 64, "1.7B": 128}
"""Its default of 128 weights to a scale, where that divides the model's width."""
WARM_UP_TOKENS = 8


def exported(options, size):
    """Made if it is missing."""
    from shapes import hub_id  # It needs QSpec, which the child process does not have.

    path = options.exports / f"{size}-int4"
    if not path.exists():
        partial = path.with_name(f"{path.name}.partial")
        command = [options.openvino / "bin/optimum-cli", "export", "openvino", "-m", hub_id(size)]
        command += ["--task", "text-generation-with-past", "--weight-format", "int4", "--sym"]
        command += ["--ratio", "1.0", "--group-size", str(GROUPS[size]), partial]
        subprocess.run(command, env=os.environ | NO_TELEMETRY, stdout=sys.stderr, check=True)
        partial.rename(path)
    return path


def sides(options, case):
    """With the floats that it chooses for this processor, and with 32-bit ones."""
    if case.size not in GROUPS or case.gguf_type != "Q4_0":
        return
    # It rounds activations in groups of 32 by default. The weights' own groups are faster.
    rounding = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": GROUPS[case.size]}
    for floats in ({}, {"INFERENCE_PRECISION_HINT": "f32"}):
        yield Child(options, case, rounding | floats)


class Child:
    name = "OpenVINO int4"

    def __init__(self, options, case, properties):
        self.settings = f"Groups of {GROUPS[case.size]}"
        order = [str(exported(options, case.size)), case.batch, case.context, case.tokens]
        order.append(properties | {"INFERENCE_NUM_THREADS": options.threads})
        self._process = subprocess.Popen(
            [options.openvino / "bin/python", __file__, json.dumps(order)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | NO_TELEMETRY,
            bufsize=0,
        )

    def turn(self):
        return self._ask(b"turn\n")

    @property
    def widths(self):
        return self._ask(b"widths\n")

    def close(self):
        with self._process:
            self._process.kill()

    def _ask(self, question):
        self._process.stdin.write(question)
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"OpenVINO's process ended with status {self._process.wait()}")
        return json.loads(line)


def widths(folder, properties):
    """Of the activations in its products, and of its cache, as compiled for this processor."""
    import openvino

    model = openvino.Core().compile_model(f"{folder}/openvino_model.xml", "CPU", properties)
    activations, keys, values = (
        model.get_property(name).get_type_name()
        for name in ("INFERENCE_PRECISION_HINT", "KEY_CACHE_PRECISION", "VALUE_CACHE_PRECISION")
    )
    # It passes over this setting on a processor that has no 8-bit dot products.
    group = model.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE")
    if group and "vnni" in Path("/proc/cpuinfo").read_text():
        activations = f"int8 from {activations}"
    return activations, keys if keys == values else f"{keys} keys, {values} values"


def serve(folder, batch, context, tokens, properties):
    """Answers each line of stdin with the speed of one turn, or with the widths."""
    import numpy as np
    import openvino
    import openvino_genai as genai

    scheduling = genai.SchedulerConfig()
    # Only where the prompt is not timed, so that a deep context is filled once.
    scheduling.enable_prefix_caching = tokens > 0 and context > 1
    scheduling.max_num_batched_tokens = max(batch * context, 256)
    scheduling.cache_size = 1
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties)

    def turn(context, tokens):
        generator = random.Random(0)
        config = genai.GenerationConfig(max_new_tokens=tokens + 1, ignore_eos=True)
        prompts = [generator.choices(range(1000, 9000), k=context) for _ in range(batch)]
        start = time.perf_counter()
        requests = [
            pipeline.add_request(index, openvino.Tensor(np.array([prompt], np.int64)), config)
            for index, prompt in enumerate(prompts)
        ]
        while not all(request.can_read() for request in requests):
            pipeline.step()
        first, steps = time.perf_counter(), 0
        while pipeline.has_non_finished_requests():
            pipeline.step()
            steps += 1
        if steps != tokens:
            raise SystemExit(f"OpenVINO took {steps} steps for {tokens} tokens")
        if tokens:
            return batch * tokens / (time.perf_counter() - first)
        return batch * context / (first - start)

    turn(min(context, WARM_UP_TOKENS), min(tokens, WARM_UP_TOKENS))
    for line in sys.stdin:
        answer = turn(context, tokens) if line == "turn\n" else widths(folder, properties)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    os.environ.update(NO_TELEMETRY)
    serve(*json.loads(sys.argv[1]))
