"""Replicas may take over each other's answers only if they would give the same tokens."""

import itertools

from qspec_llm.backends.cpu.backend import instruction_sets
from qspec_llm.cluster.model import SharedModel, how_identities_differ
from qspec_llm.core.model_ref import ModelRef
from qspec_llm.core.options import EngineOptions


def test_precision_and_cache_type_set_replicas_apart_and_drafts_do_not(tiny_model):
    def identity(precision, kv_cache_dtype, draft="off"):
        options = EngineOptions(
            precision=precision, kv_cache_dtype=kv_cache_dtype, draft=draft, max_model_len=64
        )
        return SharedModel(ModelRef(str(tiny_model)), None, options, 403, 64).load()[1]

    found = {
        case: identity(*case) for case in itertools.product(["w4a8", "w8a8"], ["auto", "int8"])
    }
    assert len(set(found.values())) == 4
    assert identity("w8a8", "int8", "w4") == found["w8a8", "int8"]
    said = how_identities_differ(found["w4a8", "auto"], found["w4a8", "int8"].replace(" 64", " 9"))
    assert said.startswith("the kv_cache_dtype is auto there and int8 here; the context is 64 ")


def test_the_kernel_set_does_not_set_replicas_apart(tiny_model, monkeypatch):
    options, found = EngineOptions(device="cpu", draft="off", max_model_len=64), set()
    for isa in instruction_sets():
        monkeypatch.setenv("QSPEC_ISA", isa)
        engine, identity = SharedModel(ModelRef(str(tiny_model)), None, options, 403, 64).load()
        assert engine.backend.isa == isa
        found.add(identity)
    assert len(found) == 1
