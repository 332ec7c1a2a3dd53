"""The ops that only the CPU has, such as sinks, convolutions and streams, in every kernel set."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.kernels.families import CPU_MODELS, TOKENS, Varied, rows
from helpers.kernels.programs import reference
from helpers.kernels.small import CONFIG, VOCAB
from helpers.kernels.states import assert_states_forget_and_are_restored
from helpers.support import relative_error

from qspec_llm.backends.cpu.backend import CpuBackend
from qspec_llm.backends.cuda.driver import CudaError
from qspec_llm.backends.cuda.support import require_support
from qspec_llm.core.ops import Buffer, ShortConv
from qspec_llm.models import build_program


class Spread(Varied):
    """Some of the experts' biases lie beyond the clamps, and the keys' are not small."""

    def vector(self, name, length):
        values = super().vector(name, length)
        if name.endswith(("gate_proj.bias", "up_proj.bias")):
            values[:2] = 9, -9
        return values * 4 if name.endswith(("k_proj.bias", "sinks")) else values


def model(name):
    """The "plain" one has convolutions with a dilation and no gates, over two blocks."""
    is_plain = name == "plain"
    config = CPU_MODELS["convolutions"] | {"hidden_size": 288} if is_plain else CPU_MODELS[name]
    program = build_program(CONFIG | config)
    if is_plain:
        plain = {"gated": False, "dilation": 3, "source": Buffer.HIDDEN}
        ops = (replace(op, **plain) if isinstance(op, ShortConv) else op for op in program.ops)
        program = replace(program, ops=tuple(ops))
    return program, Spread(VOCAB, program.delicate_matrices())


@pytest.mark.parametrize("name", [*CPU_MODELS, "plain"])
def test_logits_are_the_references_and_the_same_in_every_set_and_chunk(kernel_set, name):
    portable = CpuBackend(*model(name), 1, "portable")
    portable.allocate_cache(10, states=4)
    whole = portable.logits([rows(0, 48)], 16)
    exact = reference(*model(name), pages=10, states=4, cache_type=np.float32)
    assert relative_error(whole, exact.logits([rows(0, 48)], 16)) < 2e-3
    backend, start = kernel_set(*model(name), pages=10, threads=3, states=4), 0
    for end in (1, 3, 38, 39, 48):
        other = rows(start, end, 1, TOKENS[::-1], outputs=1)
        assert np.array_equal(backend.logits([other, rows(start, end)], 16)[1:], whole[start:end])
        start = end


@pytest.mark.parametrize("on_reference", [False, True])
@pytest.mark.parametrize("name", ["gated heads", "plain"])
def test_a_convolution_forgets_rejected_rows_and_is_saved_and_restored(name, on_reference):
    backend = reference(*model(name)) if on_reference else CpuBackend(*model(name), 2)
    backend.allocate_cache(10, states=4)
    assert_states_forget_and_are_restored(backend, drafts=16)


def test_an_8_bit_cache_keeps_the_weight_of_the_sinks():
    """A key's bias moves every score but the sink's, so it cannot be taken off."""
    program, weights = model("sinks")
    found = []
    for bits in (16, 8):
        backend = CpuBackend(program.with_cache_bits(bits), weights, 1)
        backend.allocate_cache(10)
        found.append(backend.logits([rows(0, 48)], 16))
    assert relative_error(*found) < 0.01


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("sinks", "a clamped SwiGLU, attention sinks"),
        ("convolutions", "experts chosen by a sigmoid, the op ShortConv"),
        ("gated heads", "a Gate for each head, the op ShortConv"),
    ],
)
def test_cuda_names_what_it_lacks(name, named):
    with pytest.raises(CudaError, match=named):
        require_support(model(name)[0])
