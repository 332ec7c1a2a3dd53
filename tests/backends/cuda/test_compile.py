import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
def test_every_kernel_compiles_for_ampere_and_hopper():
    script = ROOT / "benchmarks/cuda_card/compile_kernels.py"
    command = [
        sys.executable,
        script,
        "--sm=80,90",
        "--rows=16",
        "--bits=16,4",
        "--most=1",
        "--jobs=1",
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr[-3000:]
    rows = [line.split(" | ") for line in result.stdout.splitlines()[3:]]
    made = {(row[0].removeprefix("| "), row[1]): row[-1] for row in rows}

    folder = ROOT / "src/qspec_llm/backends/cuda"
    sources = "".join(path.read_text() for path in folder.glob("launches/*.py"))
    sources += (folder / "stages.py").read_text()
    kernels = {
        name.split(" as ")[0]
        for names in re.findall(r"kernels\.\w+ import (.*)", sources)
        for name in names.split(", ")
    }
    wanted = {(card, kernel) for card in ("sm_80", "sm_90") for kernel in kernels}
    assert made.keys() == wanted - {("sm_90", "product_int4")}
    assert "mma s4" in made["sm_80", "product_int4"]
    assert "wgmma s8" in made["sm_90", "product"]
