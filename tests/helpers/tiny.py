"""Tiny random models, made and saved by transformers."""

import copy
import functools

import tokenizers
import torch
import transformers

from qspec_llm.quantize.pipeline import builtin_text

VOCAB = 403  # Not a multiple of any vector width.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 80,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
QWEN4 = QWEN3_5 | {
    "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 12,  # With few, many blocks score zero, and PyTorch breaks ties its own way.
    "indexer_head_dim": 24,
    "indexer_budget": 24,
}
NGRAMS = {
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 4,
    "output_gate_type": "sigmoid",
}
GEMMA4_SMALL = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 21,
    "head_dim": 32,
    "global_head_dim": 64,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB,
    "final_logit_softcapping": 3.0,
}


@functools.cache
def tokenizer():
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(
        [builtin_text()], vocab_size=VOCAB, special_tokens=["<s>", "</s>"], show_progress=False
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(inner.to_str()),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


def save_model(folder, model_type="llama", dtype=torch.float32, **config):
    """Writes a model and its tokenizer to `folder`, and returns the transformers model."""
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SHAPE | config))
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype).eval()
    with torch.no_grad():
        # Fresh norms are all ones and fresh biases zero, which would hide a dropped one.
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if name.endswith("A_log"):  # A fresh state fades at once, which would hide it.
                tensor -= 4
            if name.endswith("gate_up_proj_bias"):  # Some must reach the clamps of gpt-oss.
                tensor += 0.3 * torch.randn_like(tensor) + 8 * (torch.rand_like(tensor) < 0.02)
            elif name.endswith("down_proj_bias"):
                tensor += 0.2 * torch.randn_like(tensor)
            is_state = name.endswith(("layer_scalar", "expert_bias"))
            if tensor.ndim == 1 and (tensor.requires_grad or is_state):
                tensor += 0.2 * torch.randn_like(tensor)
            elif name.endswith(("router.weight", "gate.weight")) and not tensor.any():
                tensor += 0.1 * torch.randn_like(tensor)
            elif name.endswith("ple.conv1d.weight"):
                tensor += 0.3 * torch.randn_like(tensor)
            if "gemma4" in model_type and name.endswith("q_norm.weight"):
                tensor *= 0.2  # Its scores have no other scale, and trained norms are this small.
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model
