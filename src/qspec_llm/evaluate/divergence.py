"""KL divergence over windows of a text, as `llama-perplexity -c 512` takes it."""

from dataclasses import replace

import numpy as np

from qspec_llm.backends import open_backend
from qspec_llm.core.assets import ModelAssets, TextAssets
from qspec_llm.core.matrix import Floats
from qspec_llm.core.options import PRECISIONS, EngineOptions
from qspec_llm.core.planes import weights_for
from qspec_llm.core.rows import Segment, pages_for
from qspec_llm.models import build_program
from qspec_llm.text.tokenizer import Tokenizer

WINDOW = 512


def cut_windows(text: str, assets: TextAssets, size: int = WINDOW) -> list[list[int]]:
    """Cuts whole windows. Each starts with the token that the model opens a text with, if any."""
    tokenizer = Tokenizer(assets)
    ids, opening = tokenizer.encode(text), tokenizer.encode("")[:1]
    starts = range(0, len(ids) - size + 1, size)
    return [opening + ids[first + len(opening) : first + size] for first in starts]


class Predictor:
    """Computes a model's whole distributions, which an engine never hands out."""

    def __init__(self, model: ModelAssets, options: EngineOptions) -> None:
        program = build_program(model.config, options.max_model_len)
        program = program.with_cache_bits(options.cache_bits)
        weights = weights_for(model, program, options.planes)
        options = replace(options, kv_cache_memory_bytes=None)
        options = replace(options, max_num_batched_tokens=WINDOW, kv_cache_tokens=WINDOW)
        self.backend = open_backend(options.device, program, weights, options.threads, options)
        self.backend.allocate_cache(pages_for(WINDOW))
        self._bits = PRECISIONS[options.precision]

    def log_probabilities(self, window: list[int]) -> Floats:
        """Predicts the window's second half, less its first token, as [tokens, vocab]."""
        pages = list(range(pages_for(len(window))))
        segment = Segment(window[:-1], 0, pages, len(window) // 2 - 1)
        logits = self.backend.logits([segment], self._bits)
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return logits


def mean_divergence(reference: Floats, found: Floats) -> float:
    """Gives the KL divergence in nats a token."""
    return float(np.einsum("ij,ij->i", np.exp(reference), reference - found).mean())
