"""The head that the engine runs is the one that PyTorch fitted, and gets the same inputs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.fake import finish
from helpers.kernels.families import CPU_MODELS, SMALLEST, Varied
from helpers.random_models import CONFIG, FAMILIES, VOCAB
from helpers.support import greedy, relative_error

from qspec_llm.checkpoint.native.reader import read_checkpoint
from qspec_llm.core.assets import ModelAssets, TextAssets
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.rows import NO_HINT, SampledToken
from qspec_llm.engine.loop import Engine
from qspec_llm.models import build_program
from qspec_llm.models.heads.fitted import FittedShape
from qspec_llm.train import plan
from qspec_llm.train.export import write_head
from qspec_llm.train.fitting import HeadFitter
from qspec_llm.train.network import NEVER, HeadNetwork, stored_states
from qspec_llm.train.rows import DecodeStep, RowFile, answer_rows
from qspec_llm.train.writing import RecordingBackend

CONFIGS = FAMILIES | {"scaled": CONFIG | SMALLEST["scaled"]}
CONFIGS |= {name: CONFIG | CPU_MODELS[name] for name in ("sinks", "convolutions")}
PROMPT = list(range(0, VOCAB, 2))
PARAMS = greedy(14, frequency_penalty=2)


def random_assets(config):
    program = build_program(config)
    weights = Varied(VOCAB, program.delicate_matrices())
    return ModelAssets("model", config, weights, None, None), program


def recorded_rows(model, program, layers):
    backend = RecordingBackend(program.with_hidden_layers(layers), model.weights, 1)
    engine = Engine(backend, EngineOptions(draft="off", kv_cache_tokens=128))
    engine.add(PROMPT, PARAMS)
    finish(engine)
    (steps,) = backend.steps.values()
    return answer_rows(PROMPT, steps)


def engine_passes(model, head, device):
    """Returns the segment and the logits of each of the head's passes, by rounds."""
    named = {"draft": "model", "draft_model": "head", "spec_tokens": 2}
    engine = Engine.load(
        model, EngineOptions(device=device, threads=1, kv_cache_tokens=128, **named), head
    )
    backend, rounds = engine.drafters[0].backend, []
    run = backend.run

    def recording(segments, bits):
        (segment,) = segments
        rounds[-1].append((segment, backend.logits(segments, bits)[0]))
        return run(segments, bits)

    backend.run = recording
    engine.add(PROMPT, PARAMS)
    while engine.busy:
        rounds.append([])
        engine.step()
    return list(filter(None, rounds))


@pytest.mark.parametrize(
    ("family", "device"), [*((family, "cpu") for family in CONFIGS), ("full", "reference")]
)
@torch.no_grad()
def test_the_engines_logits_match_at_the_first_draft_and_the_second(family, device, tmp_path):
    model, program = random_assets(CONFIGS[family])
    shape = FittedShape((program.layers // 2, program.layers), 64, 128, vocab=10)
    rows = recorded_rows(model, program, shape.layers)
    every_token = np.resize(rows, VOCAB)
    every_token["token"] = range(VOCAB)
    torch.manual_seed(0)
    network = HeadNetwork(shape, model, program, rows, every_token).eval()
    for parameter in network.parameters():
        parameter.normal_(std=parameter.shape[-1] ** -0.5)
    write_head(tmp_path, network, replace(model, text=TextAssets("")), program, {})

    table, actual, expected = network.score_table(), [], []
    for passes in engine_passes(model, read_checkpoint(tmp_path, "head"), device):
        first, _ = passes[0]
        row = rows[first.start - len(PROMPT) :][:1]
        assert (row["token"], row["hint"]) == (first.tokens, first.hints)
        start, match = network.read_states(stored_states(row)), int(row["match"][0])
        for segment, logits in passes:
            if segment is not first:
                match = int(segment.input_hidden_states[0, -32:].argmax())
            token, hint = torch.tensor(segment.tokens), torch.tensor(segment.hints)
            state, (ours,) = network(start, token, hint, torch.tensor([match]), table)
            start, tokens = network.feedback(state), [*network.ids.tolist(), *segment.hints]
            draftable = (ours > NEVER / 2).numpy()
            assert np.isfinite(logits).sum() == draftable.sum()
            actual += list(logits[tokens][draftable])
            expected += list(ours.numpy()[draftable])
    assert len(actual) > 10 * shape.vocab and {NO_HINT} < set(rows["hint"])
    # The stored hidden states have 8 bits, and so have the written weights.
    assert relative_error(np.array(actual), np.array(expected)) < 0.03


def step(token, state):
    return DecodeStep(np.float32([state]), SampledToken(token, 0.0, 0.0, [(token, 0.0)]))


def test_a_row_holds_a_token_with_the_state_before_it_and_the_choice_after_it():
    states = np.eye(4, 64) * 5
    rows = answer_rows([7, 8, 9], list(map(step, [1, 7, 8, 2], states)))
    assert rows["token"].tolist() == [1, 7, 8]
    assert rows["next"].tolist() == rows["top"][:, 0].tolist() == [7, 8, 2]
    assert (rows["hint"].tolist(), rows["match"].tolist()) == ([NO_HINT, 8, 9], [0, 1, 2])
    assert np.array_equal(stored_states(rows).float(), np.eye(3, 64) * 8)


def test_a_row_that_was_half_written_is_dropped(tmp_path):
    rows = answer_rows([7], list(map(step, range(4), np.eye(4, 64))))
    (path := tmp_path / "rows").write_bytes(rows.tobytes()[:-1])
    (file := RowFile(path, 64)).append(rows)
    assert file.read()["token"].tolist() == [0, 1, 0, 1, 2]


@pytest.mark.parametrize("bfloat16", [False, True])
def test_it_learns_a_rule_that_needs_both_the_state_and_the_token(monkeypatch, bfloat16):
    """Each token is the sum of the two before it, and a hidden state tells only the earlier."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": bfloat16})
    random, (model, program) = np.random.default_rng(0), random_assets(CONFIG)
    codes = random.normal(size=(7, 64))

    def answers(count):
        for _ in range(count):
            tokens = random.integers(7, size=2).tolist()
            while len(tokens) < 7:
                tokens.append((tokens[-1] + tokens[-2] + 1) % 7)
            yield answer_rows(tokens[:1], list(map(step, tokens[1:], codes[tokens[:-1]])))

    rows, held_out = (np.concatenate(list(answers(count))) for count in (200, 40))
    torch.manual_seed(0)
    network = HeadNetwork(FittedShape((2,), 32, 64, 7), model, program, rows)
    fitter = HeadFitter(network, rows, plan.EPOCHS)
    assert fitter.acceptance_rate(held_out) < 0.4
    for index in range(100):
        fitter.step(index / 100)
    assert fitter.acceptance_rate(held_out) > 0.95


@pytest.mark.parametrize("rows", [10_000, 400_000, 1_600_000, 100_000_000])
def test_a_head_adds_under_two_percent_to_a_model_of_a_gigabyte(rows):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 24, "vocab_size": 49152}
    program = build_program(CONFIG | sizes | {"num_attention_heads": 32})
    assert plan.weight_count(plan.shape_for(program, rows, 10**9), program) < 0.02 * 10**9
