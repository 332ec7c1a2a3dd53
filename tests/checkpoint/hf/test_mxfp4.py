"""gpt-oss as it was published, against transformers' own reading of MXFP4."""

import numpy as np
import pytest
from helpers import tiny
from helpers.families import FAMILIES
from helpers.foreign_models import (
    assert_drafts_change_nothing,
    edit_tensors,
    expected_logits,
    held_bytes,
    info_report,
    logits_of,
)
from helpers.mxfp4 import MXFP4, pack_experts
from helpers.support import relative_error

from qspec_llm.api.loading import load_model
from qspec_llm.checkpoint.hf.schemes import read_scheme
from qspec_llm.core.errors import ModelError

EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture
def published(tmp_path):
    """Every expert runs, so that all are checked and no near tie between two can matter."""
    model = tiny.save_model(
        tmp_path, "gpt_oss", **FAMILIES["gpt_oss"][1] | {"num_experts_per_tok": 6}
    )
    pack_experts(tmp_path, model)
    return tmp_path, model


def test_the_experts_keep_their_values_and_their_size(published, caplog):
    folder, model = published
    loaded, theirs = load_model(str(folder)), model.get_submodule(EXPERTS)
    gate_up, down = theirs.gate_up_proj[5].detach().T, theirs.down_proj[5].detach().T
    for kind, expected in (("gate", gate_up[::2]), ("up", gate_up[1::2]), ("down", down)):
        found = loaded.weights.matrix(f"{EXPERTS}.5.{kind}_proj", tuple(expected.shape))
        assert np.array_equal(found.dequantize(), expected) and found.runs[0].bits == 4
    assert relative_error(logits_of(loaded), expected_logits(model)) < 0.05
    assert "ignoring" not in caplog.text
    estimate = info_report(folder)["model"]["weight_bytes"]
    assert estimate == pytest.approx(held_bytes(loaded), rel=0.03)


@pytest.mark.slow
def test_drafts_change_nothing(published):
    assert_drafts_change_nothing(published[0], ["a8"])


@pytest.mark.parametrize(
    ("ending", "change", "named"),
    [
        ("gate_up_proj_blocks", lambda t: t[:, :-1], "127 rows to share"),
        ("down_proj_blocks", lambda t: t[:5], "no tensor .*experts.5.down_proj"),
        ("down_proj_scales", lambda t: t.float(), "down_proj.scales .* has type F32"),
        ("gate_up_proj_bias", lambda t: t[:, :-2], r"gate_proj.bias .* has shape \(63,\)"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(published, ending, change, named):
    name = f"{EXPERTS}.{ending}"
    edit_tensors(published[0], lambda found: found.update({name: change(found[name]).contiguous()}))
    with pytest.raises(ModelError, match=named):
        load_model(str(published[0]))


def test_another_familys_mxfp4_is_refused_from_its_config():
    with pytest.raises(ModelError, match="mxfp4 only for gpt-oss; name the unquantized"):
        read_scheme({"model_type": "llama", "quantization_config": MXFP4})
