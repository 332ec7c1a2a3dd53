"""One linear op by itself on the CPU's kernels, for the quantizer."""

import threading
from dataclasses import dataclass, replace

import numpy as np

from qspec_llm.backends import _native
from qspec_llm.backends.cpu.backend import chosen_instruction_set
from qspec_llm.backends.cpu.loader import Loader
from qspec_llm.core import machine
from qspec_llm.core.matrix import Floats, Matrix
from qspec_llm.core.ops import Buffer, Epilogue, HiddenStatesIn, HiddenStatesOut, Linear, PickRows
from qspec_llm.core.program import Program
from qspec_llm.core.rows import Segment, pages_for

ACTIVATION_BITS = 16


class LoneLinear:
    """Any number of threads may call it at once. They share the packed weights."""

    def __init__(self, op: Linear, matrix: Matrix, bias: Floats | None) -> None:
        """`matrix` and `bias` are for all of its outputs. Its norm and residual are left out."""
        (outputs, inputs), gated = matrix.shape, op.epilogue == Epilogue.GATED
        source, target = Buffer.HIDDEN, Buffer.INNER
        own = replace(
            op,
            weights=("matrix",),
            outputs=(outputs,),
            biases=() if bias is None else ("bias",),
            source=source,
            target=target,
            norm=None,
            epilogue=op.epilogue if gated else Epilogue.STORE,
        )
        widths = {source: inputs, target: outputs // 2 if gated else outputs}
        self._program = Program(
            ops=(HiddenStatesIn(source), own, PickRows((target,)), HiddenStatesOut(target, None)),
            widths=tuple(widths.get(buffer, 1) for buffer in Buffer),
            layers=0,
            caches=(),
            eps=0.0,
            max_positions=0,
        )
        self._tensors, self._isa = _Tensors(matrix, bias), chosen_instruction_set()
        self._owner = self._new_model(machine.usable_cores())
        Loader(self._owner, self._program, self._tensors, {}).load()
        self._callers: dict[int, _native.Model] = {}
        """Each thread keeps its model, whose buffers would otherwise be new pages at each call."""

    def __call__(self, x: Floats) -> Floats:
        if (model := self._callers.get(threading.get_ident())) is None:
            model = self._callers[threading.get_ident()] = self._new_model(1)
            _Borrower(model, self._program, self._tensors, self._owner).load()
            model.allocate_cache(1, 1, 1)
        segment = Segment([0] * len(x), 0, [0] * pages_for(len(x)), outputs=0)
        segment.input_hidden_states, segment.output_hidden_states = np.ascontiguousarray(x), True
        model.run([segment], ACTIVATION_BITS, False)
        return model.hidden_states().reshape(len(x), -1)

    def _new_model(self, threads: int) -> _native.Model:
        return _native.Model(self._isa, threads, list(self._program.widths), self._program.eps)


@dataclass(frozen=True)
class _Tensors:
    only_matrix: Matrix
    bias: Floats | None

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        return self.only_matrix

    def vector(self, name: str, length: int) -> Floats:
        assert self.bias is not None
        return self.bias


class _Borrower(Loader):
    def __init__(
        self, model: _native.Model, program: Program, tensors: _Tensors, owner: _native.Model
    ) -> None:
        super().__init__(model, program, tensors, {})
        self._owner = owner

    def _pack(self, matrix: Matrix, gated: bool, whole: bool) -> int:
        return self._model.borrow_weights(self._owner, 0)
