"""Qwen4's hashed n-gram embeddings: how the config defines their tables, and the ops they feed."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from qspec_llm.core import ops
from qspec_llm.core.assets import NGRAM_SEPARATOR
from qspec_llm.core.errors import ModelError
from qspec_llm.core.ngrams import HASHES, NgramTable
from qspec_llm.core.rows import PRECEDING_TOKENS
from qspec_llm.models.builder import HIDDEN
from qspec_llm.models.config import Config
from qspec_llm.models.streams import StreamsBuilder

DEFAULTS = {
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "ple_conv_kernel_size": 4,
    "seed": 1234,
}
MAX_HEADS, MAX_TAPS, MAX_HEAD_ROWS = 64, 16, 2**31
LARGEST = 2**63 - 1
SEED_STEP = 10007
"""Each table's seed is this much more than that of the one before."""


def tables_of(config: Config, layers: int) -> dict[int, NgramTable]:
    """Returns the table that each layer adds to the streams first, for those that have one."""
    listed = config.fields.get("ple_layer_ids", [])
    if not isinstance(listed, list) or not all(type(n) is int and 0 < n <= layers for n in listed):
        raise ModelError(f"the model's ple_layer_ids of {listed!r:.80} are not from 1 to {layers}")
    if not listed:
        return {}
    config = config.with_defaults(**DEFAULTS)
    longest = config.size("ngram_size", limit=PRECEDING_TOKENS + 1, least=2)
    heads = (longest - 1) * config.size("heads_per_ngram", limit=MAX_HEADS)
    width, rest = divmod(config.size("ple_embed_dim", config.size("hidden_size")), heads)
    if rest:
        raise ModelError(f"the model's ple_embed_dim is not a multiple of its {heads} n-gram heads")
    primes = _primes_from(config.size("ngram_vocab_size_base", limit=MAX_HEAD_ROWS))
    stored, tables = config.fields.get(HASHES), {}
    for index, layer in enumerate(sorted({number - 1 for number in listed})):
        sizes = list(itertools.islice(primes, heads))
        found = {
            "multipliers": _multipliers(config, index, longest),
            "sizes": sizes,
            "offsets": [0, *itertools.accumulate(sizes[:-1])],
        }
        given = stored.get(str(layer), {}) if isinstance(stored, dict) else {}
        constants = (_checked(key, given.get(key, own), len(own)) for key, own in found.items())
        multipliers, head_sizes, offsets = constants
        name = f"model.layers.{layer}.ple.ple_embedding.ngram_embedding"
        tables[layer] = NgramTable(
            name, width, multipliers, head_sizes, offsets, _separator(config)
        )
    return tables


def embed_ngrams(model: StreamsBuilder) -> dict[int, ops.Span]:
    """Returns where the embeddings of each layer that has some are."""
    tables = tables_of(model.config, model.layers)
    if not tables:
        return {}
    (width,) = {table.width * len(table.sizes) for table in tables.values()}
    target = model.buffer("all n-grams", width * len(tables))
    model.add(ops.EmbedNgrams(tuple(tables.values()), target))
    return {layer: ops.Span(target, i * width, width) for i, layer in enumerate(tables)}


def add_ngrams(model: StreamsBuilder, at: str, embeddings: ops.Span) -> None:
    """Each stream takes a value as far as it matches its key, and then a convolution of that."""
    config = model.config.with_defaults(**DEFAULTS)
    own, value = model.buffer("n-grams", embeddings.columns), model.output
    model.add(ops.Gather((embeddings,), own))
    keys = model.linear(at, {"key_proj": model.wide}, own, "streams' gates")
    model.linear(at, {"value_proj": model.hidden}, own, "block's output")
    model.add(
        ops.MatchStreams(
            model.normed(keys, f"{at}norm_key.weight", "normed keys"),
            model.normed(HIDDEN, f"{at}norm_query.weight"),
            model.shares,
        ),
        ops.SpreadOverStreams(value, HIDDEN, model.shares),
        ops.SpreadOverStreams(value, keys, model.shares, epilogue=ops.Epilogue.STORE),
    )
    taps, dilation = config.size("ple_conv_kernel_size", limit=MAX_TAPS), config.size("ngram_size")
    source, convolved = model.normed(keys, f"{at}norm_conv.weight"), keys
    model.add(
        ops.ShortConv(source, convolved, taps, f"{at}conv1d.weight", dilation=dilation),
        ops.Gate(convolved, convolved, ops.Activation.SIGMOID),
        ops.SpreadOverStreams(convolved, HIDDEN, None),
    )


def _separator(config: Config) -> int:
    given = config.fields.get(NGRAM_SEPARATOR, config.fields.get("eos_token_id"))
    first = Config({"eos_token_id": given[0] if isinstance(given, list) and given else given})
    return first.size("eos_token_id", least=0)


def _checked(key: str, values: Any, length: int) -> tuple[int, ...]:
    least, most = int(key == "sizes"), LARGEST if key == "multipliers" else LARGEST // 2
    fits = isinstance(values, list) and len(values) == length
    if not fits or not all(type(value) is int and least <= value <= most for value in values):
        raise ModelError(
            f"the {key} of the model's n-gram hash must be {length} integers of at least {least}, "
            f"not {values!r:.80}"
        )
    return tuple(values)


def _primes_from(start: int) -> Iterator[int]:
    for number in itertools.count(max(start, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number


def _multipliers(config: Config, table: int, count: int) -> list[int]:
    """These are odd numbers from SplitMix64, so small that no product with a token overflows."""
    seed = config.size("seed", limit=LARGEST, least=0) + SEED_STEP * table
    bound, found = LARGEST // config.size("vocab_size") // 2, []
    for step in range(2, count + 2):
        bits = (seed + step * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ bits >> shift) * factor % 2**64
        found.append(bits % bound * 2 + 1)
    return found
