from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.rows import Segment

_Floats = NDArray[np.float32]
_Bytes = NDArray[np.uint8]

def instruction_sets() -> list[str]: ...
def read_bandwidth(isa: str, threads: int, size: int, /) -> float: ...

class Model:
    def __init__(
        self,
        isa: str,
        threads: int,
        vocab: int,
        layers: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        widths: list[int],
        frequencies: _Floats,
        rotary_scale: float,
        /,
    ) -> None: ...
    def add_weights(
        self,
        runs: list[tuple[int, int, int, bool, _Bytes, _Bytes, _Bytes]],
        outputs: int,
        gated: bool,
        /,
    ) -> int: ...
    def add_embed(self, weights: int, target: int, /) -> None: ...
    def add_linear(
        self,
        weights: int,
        source: int,
        target: int,
        column: int,
        epilogue: int,
        eps: float,
        hadamard: int,
        permutation: NDArray[np.int32],
        gain: _Floats,
        bias: _Floats,
        /,
    ) -> None: ...
    def add_store_kv(
        self, layer: int, source: int, query_norm: _Floats, key_norm: _Floats, eps: float, /
    ) -> None: ...
    def add_attend(self, layer: int, source: int, target: int, window: int, /) -> None: ...
    def add_pick(self, buffers: list[int], /) -> None: ...
    def share_threads(self, other: Model, /) -> None: ...
    def allocate_cache(self, pages: int, /) -> None: ...
    def weight_bytes(self) -> int: ...
    def cache(self) -> NDArray[np.uint16]: ...
    def logits(self, segments: list[Segment], bits: int, /) -> _Floats: ...
    def run(self, segments: list[Segment], bits: int, /) -> tuple[list[Any], float]: ...
