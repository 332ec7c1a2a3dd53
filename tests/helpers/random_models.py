"""One tiny random model for each kind of cache, with no files and no PyTorch."""

from dataclasses import asdict

import numpy as np
from helpers.kernels.families import CPU_MODELS, MODELS, SMALLEST, Varied
from helpers.kernels.small import CONFIG, VOCAB

from qspec_llm.core.assets import ModelAssets
from qspec_llm.models import build_program
from qspec_llm.models.heads import fitted

FAMILIES = {
    "full": CONFIG,
    "windows": CONFIG | {"model_type": "mistral", "sliding_window": 40},
    "some windows": CONFIG | MODELS["shared caches"] | {"global_head_dim": 32},
    "recurrent": CONFIG | MODELS["recurrent"],
    "recurrent, with an MTP head": CONFIG | SMALLEST["dense recurrent"],
    "streams, with an MTP head": CONFIG | CPU_MODELS["streams"] | {"mtp_num_hidden_layers": 1},
    "windows and convolutions": CONFIG | CPU_MODELS["gated heads"],
}


def random_model(family):
    config = FAMILIES[family]
    weights = Varied(VOCAB, build_program(config).delicate_matrices())
    return ModelAssets(family, config, weights, None, None, identity=lambda: family)


def random_fitted_head(family):
    """Its boost favours every hint, so that some of its drafts are accepted."""
    model = random_model(family)
    program = build_program(model.config)
    shape = fitted.FittedShape((program.layers // 2, program.layers), 32, 64, vocab=40)
    sizes = fitted.model_sizes(model, program)
    vectors = fitted.model_samples(model, program) | {
        "ids": np.arange(shape.vocab, dtype=np.float32) * 2,
        "boost.bias": np.float32([2, 2]),
    }

    class HeadWeights(Varied):
        def vector(self, name, length):
            return vectors[name] if name in vectors else super().vector(name, length)

    config = {"model_type": fitted.MODEL_TYPE, **asdict(shape), "fitted_for": sizes}
    config["layers"] = list(shape.layers)
    weights = HeadWeights(VOCAB)
    return ModelAssets("fitted head", config, weights, None, None, identity=lambda: "fitted head")
