"""A fingerprint is equal wherever answers are, and says which part differs where it is not."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import tiny
from helpers.commands import invoke
from helpers.foreign_files import save_gguf
from helpers.random_models import random_model
from helpers.support import answers, greedy

from qspec_llm import LLM, AsyncLLM, InputError, QSpecError
from qspec_llm.api.loading import load_model
from qspec_llm.backends.cpu.backend import instruction_sets
from qspec_llm.backends.cuda.driver import GpuInfo
from qspec_llm.checkpoint.native.second_plane import plane_shapes, write_second_plane
from qspec_llm.checkpoint.store import contents
from qspec_llm.core.fingerprint import Fingerprint, differences
from qspec_llm.core.options import EngineOptions
from qspec_llm.engine import fingerprint
from qspec_llm.engine.fingerprint import fingerprint_of
from qspec_llm.engine.loop import Engine

SMALL = {"device": "cpu", "threads": 1, "kv_cache_tokens": 256}
OTHER_MODEL = "the model differs, in its weights, adapter, config or tokenizer"


@pytest.fixture(scope="module")
def made(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fingerprint") / "model"
    invoke("quantize", tiny_model, "-o", folder, "--planes", 2, "--calibration-tokens", 64)
    return folder


@pytest.fixture
def model(made, tmp_path):
    """Each test has a copy in another place."""
    return shutil.copytree(made, tmp_path / "moved")


def run(model, **options):
    with LLM(model, **SMALL | options) as llm:
        return llm.fingerprint, answers(llm.generate("One, two", greedy(6, logprobs=1)))


def predicted(assets, **options):
    return fingerprint_of(assets, EngineOptions(**{"device": "cpu"} | options))


def test_what_changes_no_answer_changes_no_fingerprint(made, model, monkeypatch):
    expected = run(made, draft="off")
    (model / "second-plane.safetensors").unlink()
    assert run(model) == expected
    assert run(model, draft_model=made, threads=2, max_model_len=99, max_num_seqs=1) == expected
    assert predicted(load_model(str(model))) == expected[0]
    monkeypatch.setenv("QSPEC_ISA", instruction_sets()[-1])
    (llm := AsyncLLM(model, **SMALL)).close()
    with pytest.raises(QSpecError, match="closed"):
        _ = llm.fingerprint
    with AsyncLLM(model, **SMALL) as llm:
        assert llm.fingerprint == expected[0]


@pytest.mark.parametrize(
    ("options", "clause"),
    [
        ({"precision": "w4a8"}, "the precision is w4a16 there and w4a8 here"),
        ({"precision": "w8a16"}, "the precision is w4a16 there and w8a16 here"),
        ({"kv_cache_dtype": "int8"}, "the kv_cache_dtype is auto there and int8 here"),
        ({"device": "reference"}, "the arithmetic is cpu"),
    ],
)
def test_an_option_that_changes_answers_is_named(made, options, clause):
    (old, before), (new, after) = run(made), run(made, **options)
    (said,) = differences(old, new)
    assert said.startswith(clause) and before != after
    assert predicted(load_model(str(made)), **options) == new


def test_another_second_plane_counts_only_where_it_is_read(made, model):
    zeros = ((name, np.zeros(shape, np.uint8)) for name, shape in plane_shapes(model).items())
    write_second_plane(model, zeros)
    assert run(model) == run(made)
    (old, before), (new, after) = (run(each, precision="w8a8") for each in (made, model))
    assert differences(old, new) == ["the second plane of the weights differs"] and before != after


def test_the_weights_the_config_and_the_text_are_the_model(made, tiny_model):
    assets = load_model(str(made))
    for other in (
        load_model(str(tiny_model)),
        replace(assets, config={**assets.config, "rope_parameters": {"rope_theta": 5e5}}),
        replace(assets, text=replace(assets.text, chat_template="{{ messages }}")),
        replace(assets, text=replace(assets.text, tokenizer_json="{}")),
    ):
        assert differences(predicted(assets), predicted(other)) == [OTHER_MODEL]


def test_a_rotary_scaling_that_follows_max_model_len():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    phi = {"model_type": "phi3", "rope_parameters": rope, "original_max_position_embeddings": 64}
    model = replace(model := random_model("full"), config=model.config | phi)
    short, edge, long = (
        Engine.load(model, EngineOptions(max_model_len=length, **SMALL)).fingerprint
        for length in (32, 64, 65)
    )
    (said,) = differences(short, long)
    assert short == edge and "max_model_len" in said


def test_an_imported_file_is_hashed_only_when_asked_and_once(tmp_path, monkeypatch):
    path = save_gguf(tmp_path / "one.gguf", tiny.save_model(tmp_path / "source"), "Q8_0")
    digest, reads = contents.digest, []
    monkeypatch.setattr(contents, "digest", lambda files: reads.append(files) or digest(files))
    with LLM(path, **SMALL) as llm:
        assert not reads
        assert llm.fingerprint == run(path)[0] and len(reads) == 1
        assert run(path.rename(tmp_path / "renamed.gguf"))[0] == llm.fingerprint


def test_each_gpu_has_its_own_arithmetic(monkeypatch):
    model, found = random_model("full"), []
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for name in ("H100", "A100", "H100"):
        monkeypatch.setattr(fingerprint, "find_gpu", lambda name=name: GpuInfo(name, 90, 1, 1))
        found.append(predicted(model, device="cuda"))
    assert found[0] == found[2] != found[1]
    (said,) = differences(predicted(model), found[0])
    assert said.startswith("the arithmetic is cpu") and "and cuda." in said


def test_the_stored_form_is_read_as_it_is_written():
    text = "fp_3f9a0c1e5b7d2a64.00ff00ff00ff00ff-w8a8-kv8-r1a2b3c4d-cpu1"
    parts = Fingerprint("3f9a0c1e5b7d2a64", "00ff00ff00ff00ff", "w8a8", "int8", "1a2b3c4d", "cpu1")
    assert (Fingerprint.parse(text), str(parts), differences(text, text)) == (parts, text, [])
    for name in parts._fields:
        other = parts._replace(**{name: "auto" if name == "kv_cache_dtype" else "0"})
        assert len(differences(text, str(other))) == 1
    for wrong in ("", "fp_44709d6fcb", f"{text}\n", None, 5):
        with pytest.raises(InputError, match="is not a fingerprint"):
            differences(wrong, text)
