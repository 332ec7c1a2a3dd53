"""What Qwen4 has beyond the checks of every family: n-gram tables, a draft head and GGUF files."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from helpers import qwen4, tiny
from helpers.families import FAMILIES
from helpers.foreign_models import (
    TOKENS,
    assert_drafts_change_nothing,
    edit_json,
    edit_tensors,
    expected_logits,
    info_report,
    logits_of,
)
from helpers.support import all_logits, answers, greedy, relative_error

from qspec_llm import LLM, ModelError
from qspec_llm.api.loading import load_model, open_model
from qspec_llm.backends import open_backend, open_drafter
from qspec_llm.backends.cuda.driver import CudaError
from qspec_llm.backends.cuda.support import require_support
from qspec_llm.checkpoint.native import tables, writer
from qspec_llm.core.ngrams import open_table
from qspec_llm.core.program import LAST_STREAMS
from qspec_llm.core.rows import Segment
from qspec_llm.models import build_program
from qspec_llm.quantize.pipeline import QuantizeOptions, quantize

KIND, CONFIG = FAMILIES["qwen4_moe"][0], FAMILIES["qwen4_moe"][1] | {"ple_layer_ids": [3]}
TABLE = "model.layers.2.ple.ple_embedding."
QUICK = QuantizeOptions(calibration_tokens=64)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives the folder, the model, its head and the head's tensors."""
    folder = tmp_path_factory.mktemp("qwen4")
    model = tiny.save_model(folder, KIND, **CONFIG)
    return folder, model, *qwen4.add_draft_head(folder, model)


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made[0], tmp_path / "model")


@pytest.fixture(scope="module")
def checkpoint(made, tmp_path_factory):
    quantize(open_model(str(made[0])), path := tmp_path_factory.mktemp("out") / "model", QUICK)
    return path


def table_of(model):
    (table,) = build_program(model.config).ngram_tables
    return open_table(model.weights, table.name, table.shape), table.shape[0]


def test_ngrams_end_at_the_text_models_own_end_token(made, folder, caplog):
    inner = json.loads((folder / "config.json").read_text())
    wrapper = {"model_type": "qwen4_exp", "text_config": inner, "eos_token_id": TOKENS[0]}
    (folder / "config.json").write_text(json.dumps(wrapper))
    tokens, source = [*TOKENS[:4], 1, *TOKENS[:3], 1, 1, *TOKENS[:4]], open_model(str(folder))
    with torch.no_grad():
        expected = made[1](torch.tensor([tokens])).logits[0].numpy()
    backend = open_backend("cpu", build_program(source.config), source.weights, 1)
    assert relative_error(all_logits(backend, tokens), expected) < 2e-3
    assert "ignoring" not in caplog.text
    with pytest.raises(ValueError, match="preceding tokens"):
        backend.logits([Segment(tokens[5:], 5, [0])], 16)


def test_the_hash_follows_from_the_config_unless_the_folder_stores_another(made, folder):
    bare = json.loads((folder / "config.json").read_text())
    stored = build_program(open_model(str(folder)).config).ngram_tables
    assert build_program(bare).ngram_tables == stored
    edit_tensors(folder, lambda tensors: tensors[f"{TABLE}layer_multipliers"].sub_(2))
    changed = expected_logits(transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert relative_error(logits_of(open_model(str(folder))), changed) < 2e-3
    assert relative_error(expected_logits(made[1]), changed) > 0.05


def test_an_fp8_table_has_one_scale_for_all_shards_and_is_converted_with_its_model(made, folder):
    def to_fp8(tensors):
        for name in [name for name in tensors if ".shard_" in name]:
            tensors[name] = (tensors[name] * 512).to(torch.float8_e4m3fn)
        tensors[f"{TABLE}ngram_embedding.weight_scale"] = torch.tensor([1 / 512])
        name = "model.layers.1.self_attn.o_proj.weight"
        tensors[name] = (tensors[name] * 512).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = torch.tensor([1 / 512])

    edit_tensors(folder, to_fp8)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    read, rows = table_of(open_model(str(folder)))
    original = made[1].state_dict()[f"{TABLE}ngram_embedding.weight"]
    numbers = np.random.default_rng(0).integers(rows, size=2000)
    expected = (original * 512).to(torch.float8_e4m3fn).float() / 512
    assert np.array_equal(read(numbers), expected.numpy()[numbers])
    converted = load_model(str(folder))
    assert "converted_from" in converted.quantization
    assert relative_error(table_of(converted)[0](numbers), read(numbers)) < 0.01


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda t: t.pop(f"{TABLE}ngram_embedding.shard_2.weight"), "in 2 shards, but the config"),
        (
            lambda t: t[f"{TABLE}ngram_heads_vocab_sizes"].zero_(),
            "sizes of the model's n-gram hash",
        ),
        (lambda t: t.update({n: v.byte() for n, v in t.items() if ".shard_" in n}), "U8.*GGUF"),
        (lambda t: t.update({n: v.mT.contiguous() for n, v in t.items() if "conv1d" in n}), "MLX"),
    ],
)
def test_a_folder_that_cannot_give_the_right_answer_is_refused(folder, edit, named):
    edit_tensors(folder, edit)
    with pytest.raises(ModelError, match=named):
        open_model(str(folder))


def test_a_checkpoints_table_is_within_eight_bits_and_its_damage_is_noticed(
    made, checkpoint, tmp_path
):
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    (read, rows), original = table_of(load_model(str(copy))), table_of(open_model(str(made[0])))[0]
    expected = original(np.arange(rows))
    steps = np.abs(expected).max(axis=1, keepdims=True) / 127
    assert (np.abs(read(np.arange(rows)) - expected) <= 0.5001 * steps).all()
    (part,) = read.parts
    with part.file.path.open("r+b") as file:
        file.seek(part.offset + 7 * read.row_bytes)
        file.write(bytes(read.row_bytes))
    read, _ = table_of(load_model(str(copy)))
    assert read(np.array([6, 8])).any()
    with pytest.raises(ModelError, match="damaged: the checksum of row 7"):
        read(np.array([6, 7]))


def test_a_table_is_never_whole_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "PART_ROWS", 5000)
    monkeypatch.setattr(writer, "SHARD_BYTES", 1 << 19)
    shape, pattern = (100_000, 160), np.linspace(-1, 1, 160, dtype=np.float32)
    tracemalloc.start()
    out = writer.CheckpointWriter(tmp_path)
    out.add_table("t", shape, lambda numbers: (numbers[:, None] + 1).astype("f4") * pattern)
    read = tables.stored_table(tables.TensorFiles(tmp_path.iterdir()), "t", shape, None)
    numbers = np.array([99_999, 4999, 5000, 0, 4999, 5001, 4998])
    assert np.allclose(read(numbers)[:, -1], numbers + 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < shape[0] * shape[1] / 2


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_the_draft_heads_logits_match(made, device):
    """Its blocks begin one position before those of transformers, so this stays in the budget."""
    folder, model, head, _ = made
    count, found = CONFIG["indexer_budget"], []
    hook = model.model.layers[-1].register_forward_hook(lambda *call: found.append(call[-1]))
    with torch.no_grad():
        tokens, inner = torch.tensor([TOKENS[:count]]), model.model
        model(tokens)
        hook.remove()
        embedded, places = inner.embed_tokens(tokens[:, 1:]), torch.arange(count - 1)[None]
        rotations = inner.rotary_emb(embedded, places.expand(3, 1, -1))
        mixed = head(embedded, found[0][:, :-1], rotations, torch.arange(count)[None], places, None)
        expected = model.lm_head(mixed)[0].numpy()
    source = open_model(str(folder))
    program = build_program(source.config).with_hidden_layers([LAST_STREAMS])
    main = open_backend(device, program, source.weights, 1)
    ours = open_drafter(main, program.head, source.weights, borrows=True)
    main.allocate_cache(2)
    ours.allocate_cache(2)
    segment = Segment(TOKENS[:count], 0, range(2), count - 1, output_hidden_states=True)
    (streams,) = main.run([segment], 16).hidden_states
    segment.input_hidden_states = np.pad(streams[:-1], [(1, 0), (0, 0)])
    assert relative_error(ours.logits([segment], 16), expected) < 2e-3
    assert ours.run([segment], 16).hidden_states[0].shape == streams.shape


@pytest.mark.slow
@pytest.mark.usefixtures("scripted_clock")
def test_the_draft_head_changes_nothing(checkpoint):
    assert_drafts_change_nothing(checkpoint, ("mtp", "a8+mtp"))


@pytest.mark.slow
def test_two_planes_and_an_8_bit_cache_come_close(made):
    llm = LLM(made[0], precision="w8a8", kv_cache_dtype="int8", draft="off", kv_cache_tokens=128)
    found = all_logits(llm._engine.backend, TOKENS[:24], 8)
    assert relative_error(found, expected_logits(made[1], 24)) < 0.15


def test_info_counts_the_tables_apart(checkpoint):
    stated, (read, rows) = info_report(checkpoint)["model"], table_of(load_model(str(checkpoint)))
    assert stated["parameters_on_disk"] == rows * 32
    on_disk = sum(shard.stat().st_size for shard in checkpoint.glob("weights-*"))
    assert stated["weight_bytes"] == on_disk - rows * read.row_bytes


@pytest.mark.parametrize("merged", [False, True])
def test_a_gguf_file_gives_the_folders_logits(made, tmp_path, merged, caplog):
    folder, model, _, head = made
    ours = open_model(str(qwen4.save_gguf(tmp_path / "m.gguf", model, head, merged=merged)))
    assert relative_error(logits_of(ours), expected_logits(model)) < 2e-3
    assert "ignoring" not in caplog.text
    streams, logits = np.random.default_rng(0).standard_normal((9, 3 * 128), np.float32), []
    for source in (ours, open_model(str(folder))):
        backend = open_backend("cpu", build_program(source.config).head, source.weights, 1)
        backend.allocate_cache(1)
        logits.append(
            backend.logits([Segment(TOKENS[:9], 0, [0], 9, input_hidden_states=streams)], 16)
        )
    assert relative_error(*logits) < 1e-3


def test_a_quantized_gguf_file_runs_with_its_table_in_place(made, tmp_path):
    _, model, _, head = made
    path = qwen4.save_gguf(tmp_path / "m.gguf", model, head, "Q8_0", merged=True)
    assert (
        relative_error(logits_of(load_model(str(path)), length=24), expected_logits(model, 24))
        < 0.1
    )
    plain, drafting = (
        LLM(path, draft=draft, spec_tokens=2, kv_cache_tokens=256) for draft in ("off", "mtp")
    )
    assert answers(drafting.generate(TOKENS, greedy(9))) == answers(
        plain.generate(TOKENS, greedy(9))
    )
    assert drafting.stats().drafted > 0


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"attention.compress_ratios": [0, 4, 0, 8]}, "one size for the indexer"),
        ({"attention.compress_ratios": [0, 0, 0, 0]}, "one size for the indexer"),
        ({"ple.layers": [0, 2]}, "ple.layers"),
        ({"ple.head_offsets": [0, 1, 2, 900]}, "per_layer_token_embd.*shape"),
        ({"ple.layer_multipliers": [3]}, "multipliers.*3 integers"),
    ],
)
def test_what_a_gguf_file_cannot_mean_is_refused(made, tmp_path, fields, named):
    path = qwen4.save_gguf(tmp_path / "m", made[1], made[3], edit=lambda f, _: f.update(fields))
    with pytest.raises(ModelError, match=named):
        open_model(str(path))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"output_gate_type": "tanh"}, "output_gate_type"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ({"indexer_compress_ratio": 3}, "indexer_compress_ratio of 3"),
        ({"indexer_head_dim": 8}, "indexer_head_dim"),
        ({"hc_count": 1}, "hc_count"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ({"ple_layer_ids": [0]}, "ple_layer_ids"),
        ({"ple_embed_dim": 130}, "ple_embed_dim"),
        ({"eos_token_id": None}, "eos_token_id"),
        ({"model_type": "qwen4", "num_experts": None}, "ple_layer_ids"),
        ({"quantization": {"bits": 4}}, "MLX.*GGUF"),
    ],
)
def test_what_would_change_the_answer_is_refused_from_the_config(change, named):
    with pytest.raises(ModelError, match=named):
        build_program(tiny.SHAPE | CONFIG | {"model_type": KIND} | change)


def test_cuda_names_what_it_lacks():
    with pytest.raises(CudaError, match=r"an indexer.*EmbedNgrams.*MixStreams"):
        require_support(build_program(tiny.SHAPE | CONFIG | {"model_type": KIND}))
