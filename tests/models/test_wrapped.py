"""Text models inside multimodal checkpoints, laid out as their makers publish them."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from helpers import tiny
from helpers.families import EXPERTS, FAMILIES, MINISTRAL3
from helpers.foreign_models import edit_json, edit_tensors, expected_logits, info_report, logits_of
from helpers.hub import NAME, serving
from helpers.support import PARIS, greedy, relative_error
from safetensors.torch import save_file

from qspec_llm import LLM, InputError, ModelError
from qspec_llm.api.loading import load_model, open_model
from qspec_llm.backends.cuda.driver import CudaError
from qspec_llm.backends.cuda.support import require_support
from qspec_llm.core import matrix
from qspec_llm.models import build_program

WRAPPERS = {
    "qwen3_5_moe": ("qwen3_5_moe", "model.language_model.", "model.visual.merger.weight"),
    "gemma3": ("gemma3", "language_model.model.", "vision_tower.vision_model.head.weight"),
    "gemma4-small": ("gemma4", "model.language_model.", "model.audio_tower.output_proj.weight"),
}
TEXT_SHARD, OTHER_SHARD = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))


def save_wrapped(folder, family):
    """Experts stay fused, as they are in memory. The shard for other senses is left out."""
    (kind, config), (outer, prefix, other) = FAMILIES[family], WRAPPERS[family]
    model = tiny.save_model(folder, kind, **config)
    tensors = {
        name.replace("model.", prefix, 1): tensor.clone()
        for name, tensor in model.state_dict().items()
        if not (model.config.tie_word_embeddings and name == "lm_head.weight")
    }
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / TEXT_SHARD)
    shards = dict.fromkeys(tensors, TEXT_SHARD) | {other: OTHER_SHARD}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    inner = json.loads((folder / "config.json").read_text())
    wrapper = {"model_type": outer, "text_config": inner, "vision_config": {"hidden_size": 7}}
    (folder / "config.json").write_text(json.dumps(wrapper))
    return model


@pytest.mark.parametrize("family", WRAPPERS)
def test_the_text_model_runs_without_the_other_shard(tmp_path, family, monkeypatch, caplog):
    monkeypatch.setattr(matrix, "PART_WEIGHTS", 128 * 150)  # Three parts of Gemma 4's table.
    model = save_wrapped(tmp_path, family)
    with serving(tmp_path.with_name(f"{tmp_path.name}-hub")) as hub:
        shutil.copytree(tmp_path, hub.remote)
        hub.add(OTHER_SHARD)
        source = open_model(NAME)
    assert [path.name for path in hub.local.glob("*.safetensors")] == [TEXT_SHARD]
    assert relative_error(logits_of(source), expected_logits(model)) < 2e-3
    assert source.text.eos_token_ids == (1,)
    assert "ignoring" not in caplog.text

    stated = info_report(tmp_path)["model"]
    assert stated["parameters"] == pytest.approx(model.num_parameters(), rel=0.02)
    quantized = load_model(str(tmp_path))
    assert relative_error(logits_of(quantized), logits_of(quantized, "reference")) < 2e-3
    assert relative_error(logits_of(quantized), expected_logits(model)) < 0.5


SECTIONS = {"rope_type": "default", "rope_theta": 1e5, "mrope_section": [6, 5, 5]}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
PIXTRAL = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
PIXTRAL |= {"model_type": "pixtral", "num_attention_heads": 1, "image_size": 28}
VIT = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
VISION_MODELS = {
    "qwen2_5_vl": ({"rope_parameters": SECTIONS}, QWEN_VISION | {"out_hidden_size": 128}),
    "qwen3_vl": (
        {"head_dim": 32, "rope_parameters": SECTIONS | {"mrope_interleaved": True}},
        QWEN_VISION | {"out_hidden_size": 128, "deepstack_visual_indexes": [0]},
    ),
    "qwen2_vl": ({"rope_parameters": SECTIONS}, {"depth": 1, "embed_dim": 8, "num_heads": 1}),
    "qwen3_vl_moe": (
        {"head_dim": 32, "rope_parameters": SECTIONS} | EXPERTS | {"moe_intermediate_size": 32},
        QWEN_VISION | {"out_hidden_size": 128, "deepstack_visual_indexes": [0]},
    ),
    "llava": ({"model_type": "llama"}, VIT | {"model_type": "clip_vision_model"}),
    "llava_next": ({"model_type": "mistral"}, VIT | {"model_type": "clip_vision_model"}),
    "llava_onevision": ({"model_type": "qwen2"}, VIT | {"model_type": "siglip_vision_model"}),
    "internvl": ({"model_type": "qwen3", "head_dim": 32}, VIT),
    "idefics3": ({"model_type": "llama"}, VIT),
    "smolvlm": ({"model_type": "llama"}, VIT),
    "mistral3": ({"model_type": "mistral", "head_dim": 64, "sliding_window": None}, PIXTRAL),
    "mistral3+ministral3": ({"model_type": "ministral3"} | MINISTRAL3, PIXTRAL),
}


def save_vision_model(folder, name, tied=False):
    text, vision = copy.deepcopy(VISION_MODELS[name])
    config = transformers.AutoConfig.for_model(
        name.partition("+")[0],
        text_config=tiny.SHAPE | text,
        vision_config=vision,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for tensor in model.parameters():
        tensor.data += 0.05 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", VISION_MODELS)
def test_a_vision_model_gives_the_logits_of_transformers_for_text(tmp_path, caplog, name, tied):
    model = save_vision_model(tmp_path, name, tied)
    assert relative_error(logits_of(open_model(str(tmp_path))), expected_logits(model)) < 2e-3
    assert "ignoring" not in caplog.text


def test_the_experts_of_qwen3_vl_may_have_their_inputs_first(tmp_path):
    def as_published(tensors):
        for name, tensor in model.state_dict().items():
            if ".experts." in name:
                tensors[name] = tensor.mT.contiguous()

    model = save_vision_model(tmp_path, "qwen3_vl_moe")
    edit_tensors(tmp_path, as_published)
    assert relative_error(logits_of(open_model(str(tmp_path))), expected_logits(model)) < 2e-3


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_what_a_text_config_leaves_out_is_as_in_transformers(kind):
    short = {"model_type": "llava", "text_config": {"model_type": kind}}
    full = transformers.LlavaConfig(text_config={"model_type": kind}).to_dict()
    assert build_program(short) == build_program(full)
    with pytest.raises(ModelError, match="text_model_type of 'cohere2'"):
        build_program(short | {"text_config": {"model_type": "cohere2"}})


@pytest.mark.parametrize("kind", ["mistral", "ministral3"])
def test_mistral3_goes_by_the_type_of_its_text_model(kind):
    def wrapper(text):
        return {"model_type": "mistral3", "tie_word_embeddings": False, "text_config": text}

    short = tiny.SHAPE | {"model_type": kind}
    full = transformers.Mistral3Config(text_config=dict(short)).text_config.to_dict()
    assert build_program(wrapper(short)) == build_program(full)
    # Qwen3's tensors have all of Mistral's names and shapes, and norms that it would pass over.
    with pytest.raises(ModelError, match="text_model_type of 'qwen3'"):
        build_program(wrapper(short | {"model_type": "qwen3"}))


def test_a_template_that_reads_only_lists_of_parts_gets_them(tmp_path):
    save_vision_model(tmp_path, "smolvlm")
    parts = "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}", parts))
    (result,) = LLM(tmp_path, kv_cache_tokens=64).chat(PARIS, greedy(1))
    expected = tiny.tokenizer().apply_chat_template(PARIS, add_generation_prompt=True)
    assert result.prompt_token_ids == expected["input_ids"]


def test_the_flat_layout_of_qwen2_5_vl_runs_and_refuses_an_image(tmp_path):
    model = save_vision_model(tmp_path, "qwen2_5_vl")
    rope = {"rope_scaling": {"type": "mrope", "mrope_section": [6, 5, 5]}, "rope_theta": 1e5}
    edit_json(tmp_path / "config.json", text_config=None, **tiny.SHAPE, **rope)
    (tmp_path / "chat_template.jinja").unlink()
    edit_json(tmp_path / "chat_template.json", chat_template=tiny.TEMPLATE)
    source = open_model(str(tmp_path))
    assert relative_error(logits_of(source), expected_logits(model)) < 2e-3
    assert source.text.chat_template == tiny.TEMPLATE
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(InputError, match="only text"):
        LLM(tmp_path, kv_cache_tokens=64).chat([{"role": "user", "content": [image]}])


def test_what_these_families_cannot_do_is_named():
    ministral = tiny.SHAPE | MINISTRAL3 | {"model_type": "mistral3"}
    require_support(build_program(ministral, 32))
    with pytest.raises(CudaError, match="ScaleByPosition"):
        require_support(build_program(ministral, 33))
    granite = tiny.SHAPE | FAMILIES["granite4"][1] | {"model_type": "granitemoehybrid"}
    with pytest.raises(ModelError, match="Mamba layers"):
        build_program(granite | {"layer_types": ["mamba", "attention"]})
    with pytest.raises(ModelError, match="num_local_experts of 8"):
        build_program(granite | {"num_local_experts": 8})
