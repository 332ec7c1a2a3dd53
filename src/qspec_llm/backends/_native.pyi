from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.rows import Segment

_Floats = NDArray[np.float32]
_Integers = NDArray[np.int32]
_Bytes = NDArray[np.uint8]

def instruction_sets() -> list[str]: ...
def read_bandwidth(isa: str, threads: int, size: int, /) -> float: ...
def search_grids(isa: str, search: object, codes: _Floats, scales: _Floats, /) -> None: ...

class Model:
    def __init__(self, isa: str, threads: int, widths: list[int], eps: float, /) -> None: ...
    def define_weights(
        self,
        runs: list[tuple[str, int, int, int, bool, list[_Bytes]]],
        outputs: int,
        gated: bool,
        whole: bool,
        /,
    ) -> int: ...
    def borrow_weights(self, other: Model, weights: int, /) -> int: ...
    def define_linear(
        self,
        weights: int,
        source: int,
        target: int,
        column: int,
        epilogue: int,
        activation: int,
        normed: bool,
        hadamard: int,
        permutation: _Integers,
        gain: _Floats,
        bias: _Floats,
        /,
    ) -> int: ...
    def define_cache(
        self, kv_heads: int, dim: int, window: int, bits: int, shift: _Floats, sizes: _Floats, /
    ) -> int: ...
    def define_rope(self, frequencies: _Floats, scale: float, /) -> int: ...
    def define_state(
        self, key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int, /
    ) -> int: ...
    def define_indexer(
        self,
        cache: int,
        source: int,
        heads: int,
        rope: int,
        block: int,
        budget: int,
        query_norm: _Floats,
        key_norm: _Floats,
        /,
    ) -> int: ...
    def add_norm_streams(
        self, streams: int, source: int, target: int, weight: _Floats, /
    ) -> None: ...
    def add_mix_streams(self, streams: int, source: int, target: int, gates: int, /) -> None: ...
    def add_spread_over_streams(
        self, source: int, target: int, gates: int, scale: float, epilogue: int, /
    ) -> None: ...
    def add_match_streams(self, streams: int, source: int, other: int, target: int, /) -> None: ...
    def add_scale_by_position(
        self, target: int, columns: int, gain: float, step: int, /
    ) -> None: ...
    def add_embed(self, weights: int, target: int, first_token: int, hints: bool, /) -> None: ...
    def add_hidden_states_in(self, target: int, /) -> None: ...
    def add_linear(self, linear: int, /) -> None: ...
    def add_experts(
        self,
        scores: int,
        target: int,
        active: int,
        among_chosen: bool,
        sigmoid: bool,
        epilogue: int,
        scales: _Floats,
        choice_bias: _Floats,
        linears: _Integers,
        /,
    ) -> None: ...
    def add_store_kv(
        self,
        cache: int,
        source: int,
        heads: int,
        rope: int,
        query_norm: _Floats,
        key_norm: _Floats,
        value_norm: bool,
        queries_only: bool,
        /,
    ) -> None: ...
    def add_attend(
        self,
        cache: int,
        source: int,
        target: int,
        heads: int,
        divisor: float,
        first: int,
        causal: bool,
        sinks: _Floats,
        indexer: int,
        /,
    ) -> None: ...
    def add_short_conv(
        self,
        source: int,
        target: int,
        dilation: int,
        gated: bool,
        weights: _Floats,
        bias: _Floats,
        /,
    ) -> None: ...
    def add_delta_net(
        self,
        state: int,
        source: int,
        rates: int,
        target: int,
        taps: _Floats,
        decay_rates: _Floats,
        decay_biases: _Floats,
        norm: _Floats,
        gate: int,
        /,
    ) -> None: ...
    def add_norm(self, source: int, target: int, epilogue: int, weight: _Floats, /) -> None: ...
    def add_gate(self, source: int, target: int, activation: int, /) -> None: ...
    def add_scale(self, target: int, factor: float, /) -> None: ...
    def add_soft_cap(self, target: int, cap: float, /) -> None: ...
    def add_gather(self, target: int, spans: _Integers, /) -> None: ...
    def add_pick(self, buffers: _Integers, /) -> None: ...
    def add_hidden_states_out(self, source: int, norm: _Floats, buffers: _Integers, /) -> None: ...
    def add_scatter(self, source: int, target: int, ids: _Integers, /) -> None: ...
    def add_boost(self, source: int, target: int, /) -> None: ...
    def add_output_head(
        self, linear: int, cap: float, span_ends: _Integers, scales: _Floats, /
    ) -> None: ...
    def share_threads(self, other: Model, /) -> None: ...
    def allocate_cache(self, pages: int, window_pages: int, states: int, /) -> None: ...
    def entry_bytes(self, kinds: int, /) -> int: ...
    def export_entry(self, kinds: int, entry: int, out: _Bytes, /) -> None: ...
    def import_entry(self, kinds: int, entry: int, position: int, data: _Bytes, /) -> None: ...
    def second_plane_bytes(self) -> int: ...
    def weight_bytes(self) -> int: ...
    def cache(self) -> _Bytes: ...
    def hidden_states(self) -> _Floats: ...
    def logits(self, segments: list[Segment], bits: int, first_plane: bool, /) -> _Floats: ...
    def run(
        self, segments: list[Segment], bits: int, first_plane: bool, /
    ) -> tuple[list[Any], float]: ...
