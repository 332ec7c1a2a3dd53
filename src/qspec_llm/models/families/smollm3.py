"""SmolLM3: Llama with no rotation in every fourth layer."""

from qspec_llm.core.errors import ModelError
from qspec_llm.core.program import Program
from qspec_llm.models.config import MAX_LAYERS, Config
from qspec_llm.models.decoder import Traits, decoder, windows


def smollm3(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(
        max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True
    )
    layers = config.size("num_hidden_layers", limit=MAX_LAYERS)
    interval = config.size("no_rope_layer_interval", 4)
    # Despite its name, the list is true for the layers that do rotate.
    rotates = config.fields.get("no_rope_layers", [(i + 1) % interval for i in range(layers)])
    if not isinstance(rotates, list) or len(rotates) < layers:
        raise ModelError(f"the model's no_rope_layers of {rotates!r:.80} is not valid")
    slides, bias = config.flag("use_sliding_window"), config.flag("attention_bias")
    traits = Traits(
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=config.flag("mlp_bias"),
        rotates=lambda layer: bool(rotates[layer]),
        window=windows(config, 0, lambda layer: slides and not rotates[layer]),
    )
    return decoder(config, traits, max_model_len)


TYPES = {"smollm3": smollm3}
