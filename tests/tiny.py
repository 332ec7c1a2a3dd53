"""Tiny random models, made and saved by transformers."""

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
    settings = transformers.AutoConfig.for_model(model_type, **SHAPE | config)
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype).eval()
    with torch.no_grad():
        # Fresh norms are all ones and fresh biases zero, which would hide a dropped one.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model
