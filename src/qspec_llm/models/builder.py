"""Collects the ops of a model, and numbers the buffers and caches that they use."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qspec_llm.core.errors import ModelError
from qspec_llm.core.ops import (
    Activation,
    Attend,
    Buffer,
    DeltaNet,
    Embed,
    Epilogue,
    Experts,
    HiddenStatesIn,
    HiddenStatesOut,
    Indexer,
    Linear,
    Op,
    PickRows,
    Rope,
    Scale,
    ShortConv,
    SoftCap,
    StoreKV,
    live_before,
)
from qspec_llm.core.program import Cache, Program, State
from qspec_llm.models.config import MAX_LAYERS, Config

HIDDEN = Buffer.HIDDEN
EMBEDDING = "model.embed_tokens"
MAX_HEADS = 1024
MAX_HEAD_DIM = 512
MAX_EXPERTS = 1024
MAX_WIDTH = 2**22
ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU,
}


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    dim: int

    def __post_init__(self) -> None:
        if self.count % self.kv_count or self.dim % 2:
            raise ModelError(
                f"{self.count} heads of size {self.dim} cannot share {self.kv_count} KV heads"
            )

    @classmethod
    def of(cls, config: Config) -> "Heads":
        count = config.size("num_attention_heads", limit=MAX_HEADS)
        dim = config.size("head_dim", config.size("hidden_size") // count, MAX_HEAD_DIM)
        return cls(count, config.size("num_key_value_heads", count), dim)

    @property
    def queries(self) -> int:
        return self.count * self.dim

    @property
    def keys(self) -> int:
        return self.kv_count * self.dim


class Builder:
    """Its methods add ops in the order in which they are called."""

    def __init__(
        self, config: Config, activation: Activation = Activation.SILU, streams: int = 1
    ) -> None:
        config.require("is_causal", True)
        self.config, self.activation = config, activation
        self.hidden, self.vocab = config.size("hidden_size"), config.size("vocab_size")
        self.layers = config.size("num_hidden_layers", limit=MAX_LAYERS)
        self.ops: list[Op] = []
        self.streams = streams
        self.source: int = HIDDEN
        """Attention, MLPs and the output head read this buffer."""
        self._buffers = {
            ("hidden", streams * self.hidden): 0,
            ("logits", self.vocab): int(Buffer.LOGITS),
        }
        self._caches: list[Cache] = []
        self._states: list[State] = []

    def buffer(self, role: str, width: int) -> int:
        """The same role and width give the same buffer, so that layers reuse their memory."""
        if width > MAX_WIDTH:
            raise ModelError(
                f"the model's config implies rows of {width} values, which is too many"
            )
        if (role, width) not in self._buffers:
            taken, usual = self._buffers.values(), Buffer.__members__.get(role.upper())
            is_first = usual is not None and usual not in taken
            self._buffers[role, width] = usual if usual and is_first else max(taken) + 1
        return self._buffers[role, width]

    def cache(self, heads: Heads, window: int = 0) -> int:
        self._caches.append(Cache(heads.kv_count, heads.dim, window))
        return len(self._caches) - 1

    def state(self, shape: State) -> int:
        self._states.append(shape)
        return len(self._states) - 1

    def add(self, *ops: Op) -> None:
        self.ops += ops

    def embed(self, scale: float = 1.0) -> None:
        self.add(Embed(EMBEDDING, HIDDEN))
        if scale != 1:
            self.add(Scale(HIDDEN, scale))

    def linear(
        self, prefix: str, outputs: Mapping[str, int], source: int, role: str, **options: Any
    ) -> int:
        """Returns the buffer that it fills. `options` are those of `Linear`, and `bias`."""
        op = self._linear(prefix, outputs, source, role, **options)
        self.add(op)
        return op.target

    def attend(
        self,
        source: int,
        heads: Heads,
        cache: int,
        rope: Rope | None,
        divisor: float | None = None,
        first: int = 0,
        sinks: str | None = None,
        indexer: Indexer | None = None,
        **options: Any,
    ) -> int:
        """`options` are those of `StoreKV`."""
        target, divisor = self.buffer("attended", heads.queries), divisor or math.sqrt(heads.dim)
        self.add(
            StoreKV(cache, source, heads.count, rope, **options),
            Attend(
                cache, source, target, heads.count, divisor, first, sinks=sinks, indexer=indexer
            ),
        )
        return target

    def gate_and_up(self, prefix: str, inner: int, norm: str | None, **options: Any) -> int:
        """The first half of an MLP, from the residual stream."""
        self.add(op := self._gate_and_up(prefix, inner, norm, "inner", **options))
        return op.target

    def add_to_hidden(self, name: str, source: int, **options: Any) -> None:
        self.linear(name, {"": self.hidden}, source, "hidden", epilogue=Epilogue.ADD, **options)

    def experts(
        self,
        prefix: str,
        scores: int,
        active: int,
        inner: int,
        norm: str | None,
        target: int = HIDDEN,
        scale: float = 1.0,
        bias: bool = False,
        **options: Any,
    ) -> None:
        """Adds one expert for each column of `scores`. `options` are those of `Experts`."""
        count, pairs = self._widths()[scores], []
        if active > count:
            raise ModelError(f"the model's config chooses {active} of {count} experts")
        for index in range(count):
            at = f"{prefix}{index}."
            first = self._gate_and_up(at, inner, norm, "expert's inner", bias=bias)
            down = {"down_proj": self.hidden}
            second = self._linear(at, down, first.target, "expert's", bias, scale=scale)
            pairs.append((first, second))
        self.add(Experts(scores, tuple(pairs), target, active, **options))

    def finish(
        self,
        max_positions: int,
        norm: str | None = "model.norm.weight",
        scale: float = 1.0,
        cap: float | None = None,
        outputs: tuple[int, ...] = (),
        **options: Any,
    ) -> Program:
        """Adds the output head. `outputs` go to `HiddenStatesOut`, `options` to `Program`."""
        head = EMBEDDING if self.config.flag("tie_word_embeddings") else "lm_head"
        self.add(HiddenStatesOut(self.source, norm, outputs))
        logits = self.linear(head, {"": self.vocab}, self.source, "logits", norm=norm, scale=scale)
        if cap:
            self.add(SoftCap(logits, cap))
        return self.program(max_positions, **options)

    def program(self, max_positions: int, **options: Any) -> Program:
        """Ends a model whose ops have already filled the logits."""
        return Program(
            ops=tuple(_with_pick(self.ops)),
            widths=self._widths(),
            layers=self.layers,
            streams=self.streams,
            caches=tuple(self._caches),
            states=tuple(self._states),
            eps=self.config.number("rms_norm_eps", 1e-6),
            max_positions=max_positions,
            **options,
        )

    def _widths(self) -> tuple[int, ...]:
        widths = {buffer: width for (_, width), buffer in self._buffers.items()}
        return tuple(widths.get(buffer, 1) for buffer in range(max(widths) + 1))

    def _gate_and_up(
        self,
        prefix: str,
        inner: int,
        norm: str | None,
        role: str,
        fused: bool = False,
        **options: Any,
    ) -> Linear:
        outputs = {"gate_up_proj": 2 * inner} if fused else {"gate_proj": inner, "up_proj": inner}
        options |= {"epilogue": Epilogue.GATED, "activation": self.activation}
        return self._linear(prefix, outputs, self.source, role, norm=norm, **options)

    def _linear(
        self,
        prefix: str,
        outputs: Mapping[str, int],
        source: int,
        role: str,
        bias: bool = False,
        **options: Any,
    ) -> Linear:
        names, width = tuple(prefix + name for name in outputs), sum(outputs.values())
        if options.get("epilogue") == Epilogue.GATED:
            width //= 2
        biases = tuple(f"{name}.bias" for name in names if bias)
        target = self.buffer(role, width)
        return Linear(names, tuple(outputs.values()), source, target, biases=biases, **options)


def activation_of(config: Config, field: str, *supported: str) -> Activation:
    """The first of `supported` is the default."""
    config.require(field, *supported)
    return ACTIVATIONS[config.fields.get(field, supported[0])]


def _with_pick(ops: list[Op]) -> list[Op]:
    """Once the last cache or state is written, rows that need no logits have no more to give."""
    end = 0
    for index, op in enumerate(ops):
        if isinstance(op, DeltaNet | ShortConv | Embed | HiddenStatesIn):
            end = index + 1
        elif isinstance(op, StoreKV) and not op.queries_only:
            end = index + 2  # Its attention follows, and scores pages by the last rows of all.
    live = frozenset[int]()
    for op in reversed(ops[end:]):
        live = live_before(op, live)
    return [*ops[:end], PickRows(tuple(sorted(live))), *ops[end:]]
