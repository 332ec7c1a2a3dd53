"""Every kernel set gives the recorded tokens and log-probabilities, bit for bit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import golden
from numpy._core._multiarray_umath import __cpu_dispatch__ as numpy_kernels

from qspec_llm.core import arithmetic
from qspec_llm.core.options import KV_CACHE_TYPES, PRECISIONS

VERSION, RECORDED = golden.recorded()
CHANGED = (
    "If only this kernel set differs, it breaks a rule of csrc/arithmetic.h. If the answers are "
    "meant to change, raise arithmetic.VERSION and run `python tests/helpers/golden.py`."
)
PRINT_HASHES = """
import json, sys
from helpers import golden
configs = json.load(sys.stdin)
print(json.dumps({n: golden.hashes(n, c, golden.installed()) for n, c in configs.items()}))
"""


@pytest.fixture(scope="module")
def configs():
    return golden.configs()


def test_every_family_precision_and_cache_type_is_recorded(configs):
    assert (VERSION, RECORDED.keys()) == (arithmetic.VERSION, configs.keys()), (
        "run `python tests/helpers/golden.py`"
    )
    assert set(golden.PASSES[16]) == set(PRECISIONS)
    assert set(golden.PASSES) == set(KV_CACHE_TYPES.values())
    assert all(len(set(hashes.values())) == len(hashes) for hashes in RECORDED.values())


@pytest.mark.parametrize("name", RECORDED)
def test_answers_have_the_recorded_hashes(kernel_set, configs, name):
    assert golden.hashes(name, configs[name], kernel_set) == RECORDED[name], CHANGED


@pytest.mark.parametrize(
    "tensor",
    [
        "model.layers.0.linear_attn.A_log",
        "model.layers.0.mlp.up_proj",
        "model.layers.1.self_attn.k_proj",
    ],
)
def test_the_last_bit_of_one_number_changes_a_hash(configs, tensor):
    # A norm's weight is no such number: rounding the activations often takes its last bit away.
    class OneBitOff(golden.HashedWeights):
        def vector(self, name, length):
            values = super().vector(name, length)
            values.view(np.uint32)[np.abs(values).argmax()] ^= name == tensor
            return values

        def matrix(self, name, shape):
            matrix = super().matrix(name, shape)
            if name == tensor:
                matrix.runs[0].scales.view(np.uint16)[0, 0] ^= 1
            return matrix

    found = golden.hashes("qwen3_5", configs["qwen3_5"], golden.installed(), OneBitOff)
    assert found["w4a16"] != RECORDED["qwen3_5"]["w4a16"]


@pytest.mark.slow
def test_numpy_libm_and_blas_may_take_their_paths_for_an_old_processor(configs):
    old = {
        "NPY_DISABLE_CPU_FEATURES": " ".join(numpy_kernels),
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F,-AVX2,-FMA,-FMA4,-AVX",
        "OPENBLAS_CORETYPE": "Nehalem",
    }
    printed = subprocess.check_output(
        [sys.executable, "-c", PRINT_HASHES],
        input=json.dumps(configs).encode(),
        cwd=Path(golden.__file__).parents[1],
        env=os.environ | old,
    )
    assert json.loads(printed) == RECORDED
