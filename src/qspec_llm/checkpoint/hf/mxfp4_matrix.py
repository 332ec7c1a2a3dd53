"""The experts of gpt-oss as they were published, in MXFP4.

A matrix has `blocks`, each of 32 4-bit floats with the first in the low half of a byte, and
`scales`, which hold one exponent for each block.
"""

from qspec_llm.checkpoint.foreign import fp4_run
from qspec_llm.checkpoint.tensors import TensorFiles
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import UNIT, Matrix

MXFP4 = "MXFP4"
MXFP4_BITS = 4 + 8 / UNIT


class Mxfp4Matrix:
    """Making one checks every shape and type against the headers; `read` takes the values."""

    kind = MXFP4

    def __init__(self, tensors: TensorFiles, name: str, shape: tuple[int, int]) -> None:
        self._tensors, self._name, (outputs, inputs) = tensors, name, shape
        if inputs % UNIT:
            raise ModelError(f"{name} has a width of {inputs}, which is no multiple of {UNIT}")
        tensors.typed(f"{name}.blocks", (outputs, inputs // UNIT, UNIT // 2), "U8")
        tensors.typed(f"{name}.scales", (outputs, inputs // UNIT), "U8")

    def read(self) -> Matrix:
        blocks, exponents = (self._tensors.read(f"{self._name}.{p}") for p in ("blocks", "scales"))
        return Matrix((fp4_run(self._name, blocks.reshape(len(blocks), -1), exponents),))
