"""A Ray that is already running: config files, files of prompts, and what can go wrong."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import openai
import pytest
import yaml
from helpers.embedding_model import save_embedding_model
from helpers.processes import replicas
from helpers.server import Client, free_port, wait_until
from helpers.support import COUNT, SMOL, assert_refused, greedy, qspec

from qspec_llm import LLM, InputError, ModelError
from qspec_llm.api.loading import cached_checkpoint, load_model, open_model
from qspec_llm.batch.answerer import AnswerOptions
from qspec_llm.batch.inputs.prompts import read_prompts
from qspec_llm.core import machine
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.rows import pages_for
from qspec_llm.quantize.pipeline import QuantizeOptions, quantize

pytestmark = pytest.mark.networked

CORES = 4
CHOOSE_ARITHMETIC = """
import pathlib
if pathlib.Path(__file__).with_name("another arithmetic").exists():
    from qspec_llm.core import arithmetic
    arithmetic.VERSION = 0
"""
WITHOUT_RAY = "import sys; sys.modules['ray'] = None; from qspec_llm.cli import main; main()"


@pytest.fixture(scope="module")
def address(cache):
    import ray  # Slow to load, so not while the tests are collected.

    from qspec_llm.cluster.runtime import connected

    with connected(None, CORES):
        yield ray.get_runtime_context().gcs_address


def shared(model, **options):
    from qspec_llm.cluster.model import SharedModel

    options = EngineOptions(**{"threads": 1} | options)
    return SharedModel.of(str(model), load_model(str(model)), options)


def test_a_file_of_prompts_gets_what_one_process_gives(address, tiny_model, tmp_path):
    prompts, one, many = (tmp_path / name for name in ("prompts.txt", "one", "many"))
    prompts.write_text("".join(f"Prompt {n} caf\u00e9\n" for n in range(50)))
    command = ("generate", tiny_model, "-i", prompts, "--max-tokens", 12, "--temperature", 1)
    command += ("--seed", 5, "--threads", 1, "--max-num-seqs", 2)
    qspec(*command, "-o", one)
    many.write_bytes(one.read_bytes()[:500])  # As a run that was cut off leaves it.
    result = qspec(*command, "-o", many, "--replicas", 2, "--ray-address", address)
    assert many.read_bytes() == one.read_bytes(), result.stderr
    ours = re.sub(r".*Set ray log level.*\n", "", result.stderr)
    assert re.fullmatch(r"Resuming .*\n(\d+ of 50 results.*\n)+", ours), ours


def test_a_batch_file_gets_what_one_process_gives(address, tiny_model):
    def choices(*flags):
        bodies = [{"prompt": f"Prompt {n}", "seed": n, "max_tokens": n} for n in range(20)]
        lines = [{"custom_id": b["prompt"], "url": "/v1/completions", "body": b} for b in bodies]
        command = ("run-batch", tiny_model, "-i", "-", "--threads", 1, "--max-num-seqs", 2, *flags)
        result = qspec(*command, input="\n".join(map(json.dumps, lines)))
        assert "1 request failed" in result.stderr, result.stderr
        return [
            json.loads(r)["response"]["body"].get("choices") for r in result.stdout.splitlines()
        ]

    assert choices("--replicas", 2, "--ray-address", address) == choices()


def test_a_prompt_that_cannot_run_is_found_on_a_replica(address, tiny_model, tmp_path):
    from qspec_llm.cluster.batch import ClusterAnswerer

    (tmp_path / "in.txt").write_text("short\n" + "long " * 50)
    answerer = ClusterAnswerer(shared(tiny_model, max_model_len=32), AnswerOptions(greedy()), 2)
    with pytest.raises(InputError, match=r"^line 2: .* max_model_len \(32\)"):
        answerer.check(read_prompts(tmp_path / "in.txt"), False)


def test_a_replica_that_cannot_start_says_why_and_leaves_nothing(address, tiny_model, tmp_path):
    import ray

    load_model(str(tiny_model))
    damaged = shutil.copytree(cached_checkpoint(str(tiny_model)), tmp_path / "damaged")
    (shard,) = damaged.glob("weights-*")
    shard.write_bytes(shard.read_bytes()[:-64] + bytes(range(64)))
    result = qspec("serve", damaged, "--port", 0, "--replicas", 1, "--ray-address", address)
    assert_refused(result, "a replica failed to start", shard.name, "checksum")
    assert "ModelError" not in result.stderr
    wait_until(lambda: "SERVE" not in str(ray.util.list_named_actors(all_namespaces=True)))


def test_each_replica_gets_its_share_or_the_error_says_what_is_short(address, monkeypatch):
    from ray.util import placement_group, remove_placement_group

    from qspec_llm.cluster import resources

    options = EngineOptions(device="cpu")
    assert [resources.share(options, count).threads for count in (1, 2, 3)] == [4, 2, 1]
    for chosen, count, words in (
        (options, 5, "too few cores for 5 replicas with 1 each: there are 4"),
        (EngineOptions(device="cpu", threads=3), 2, "too few cores .* 3 each"),
        (EngineOptions(device="cuda"), 64, "too few GPUs for 64 replicas"),
    ):
        with pytest.raises(InputError, match=words):
            resources.check_room(resources.share(chosen, count), count)
    monkeypatch.setattr(resources, "FREE_SECONDS", 0.5)
    other_work = placement_group([{"CPU": 3}])
    assert other_work.wait(60)
    with pytest.raises(InputError, match="other work on the cluster leaves"):
        resources.check_room(resources.share(options, 2), 2)
    remove_placement_group(other_work)


def test_a_machine_without_the_checkpoint_gets_a_copy(address, tiny_model, tmp_path, monkeypatch):
    model = shared(tiny_model)
    assert model.source.local_folder() == cached_checkpoint(str(tiny_model)).resolve()
    monkeypatch.setenv("QSPEC_CACHE", str(tmp_path))
    copy = str(model.source.fetch())
    assert Path(copy).parent == tmp_path
    assert shared(copy).load()[1] == model.load()[1]

    gone = replace(model.source, folder=tmp_path / "gone", fingerprint="0")
    with pytest.raises(ModelError, match=r"cannot copy .*gone"):
        gone.local_folder()


def test_other_weights_have_another_identity(address, tiny_model, tmp_path):
    quantize(open_model(str(tiny_model)), tmp_path / "q", QuantizeOptions(group_size=32))
    first, second = (shared(name).load()[1].split(",") for name in (tiny_model, tmp_path / "q"))
    assert first[0] != second[0] and first[1:] == second[1:]


def test_threads_and_drafts_are_no_part_of_an_identity(address, tiny_model, tiny_draft_model):
    (plain, first), (drafting, second) = (
        shared(tiny_model, **options).load()
        for options in ({"draft": "off"}, {"threads": 2, "draft_model": tiny_draft_model})
    )
    assert not plain.drafters and drafting.drafters[0].backend.program.layers == 1
    assert first == second


def test_a_draft_models_cache_counts_in_a_replicas_share(
    address, tiny_model, tiny_draft_model, monkeypatch
):
    models = [shared(tiny_model, draft_model=name) for name in (None, tiny_draft_model)]
    monkeypatch.setattr(machine, "usable_cores", lambda: 4)
    monkeypatch.setattr(machine, "free_memory", lambda: 48 << 20)
    # One core of four gets 6 MiB, and each layer keeps 264 bytes of a token.
    tokens = [model.load()[0].kv_cache_tokens for model in models]
    assert tokens == [16 * pages_for((6 << 20) // (layers * 264)) for layers in (2, 3)]


def test_a_draft_model_with_another_tokenizer_is_refused_before_any_replica(address, tiny_model):
    with pytest.raises(ModelError, match=f"draft model {SMOL} has another tokenizer"):
        shared(tiny_model, draft_model=SMOL)
    assert shared(tiny_model, draft_model=SMOL, draft="lookup").draft_source is None


def test_replicas_get_settings_that_the_checkpoint_does_not_hold(address, tiny_model):
    from qspec_llm.cluster.model import SharedModel

    stored = load_model(str(tiny_model))
    corrected = replace(
        stored,
        config={**stored.config, "max_position_embeddings": 96},
        text=replace(stored.text, eos_token_ids=(1, 7)),
    )
    loaded = SharedModel.of(str(tiny_model), corrected, EngineOptions()).source.load()
    assert (loaded.config, loaded.text) == (corrected.config, corrected.text)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({}, "model must be"),
        ({"model": "a/b", "api_key": "k"}, "unknown argument api_key"),
        ({"model": "a/b", "replicas": 0}, "replicas must be"),
        ({"model": "a/b", "replicas": 2, "autoscaling": {}}, "either replicas"),
        ({"model": "a/b", "autoscaling": {"most": 2}}, "no setting most"),
    ],
)
def test_the_builder_names_a_bad_argument(args, words):
    from qspec_llm.cluster.app import build

    with pytest.raises(InputError, match=words):
        build(args)


def test_the_config_file_scales_up_and_moves_no_stream_to_another_arithmetic(
    address, tiny_model, tmp_path
):
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    page = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    (application,) = config["applications"]
    args = application["args"]
    args |= {"model": str(tiny_model), "threads": 1, "max_num_seqs": 1, "replica_timeout": 1}
    (tmp_path / "embedding").mkdir()
    args["embedding_model"] = str(save_embedding_model(tmp_path / "embedding"))
    args["autoscaling"] |= {"max_replicas": 2, "target_ongoing_requests": 1, "upscale_delay_s": 0}
    args["autoscaling"] |= {"metrics_interval_s": 0.2, "look_back_period_s": 0.5}
    (tmp_path / "sitecustomize.py").write_text(CHOOSE_ARITHMETIC)
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    variables = {"PYTHONPATH": path, "QSPEC_API_KEY": "sesame"}
    application["runtime_env"] = {"env_vars": variables}

    def running():
        status = serve.status().applications[application["name"]]
        assert status.status != "DEPLOY_FAILED", status.message
        states = status.deployments and status.deployments["Replica"].replica_states
        return status.status == "RUNNING" and states.get("RUNNING")

    front = Client(str(tiny_model), free_port(), "sesame")
    serve.start(http_options={"host": "127.0.0.1", "port": front.port})
    try:
        # This is the call that `serve deploy` has the dashboard make.
        _get_global_client().deploy_apps(ServeDeploySchema.model_validate(config))
        wait_until(lambda: running() == 1, 120)
        (tmp_path / "another arithmetic").touch()  # Before any load can start a replica.
        local, answer = LLM(tiny_model, draft="off"), front.complete()
        assert answer.choices[0].text == local.generate(COUNT, greedy())[0].outputs[0].text
        assert answer.system_fingerprint == local.fingerprint
        assert front.send("/v1/models")[0] == 401
        with front.start_stream(n=64) as stream:
            next(stream)
        front.wait_until_idle()
        assert front.metric("request_success_total", finished_reason="abort") > 0

        (first,) = replicas()
        held = list(range(10, 74))  # A prompt that the router will keep sending to `first`.
        with front.start_stream(n=64, prompt=held), front.start_stream(n=64):
            wait_until(lambda: running() == 2, 120)
        front.wait_until_idle()
        stream = front.start_stream(n=64, prompt=held)
        next(stream)
        first.kill()
        with pytest.raises(openai.APIError, match=r"go on differently .* and cpu0 here"):
            list(stream)
        said, options = front.chat().choices[0].message.content, {"temperature": 0}
        response = front.respond(max_output_tokens=24, stream=True, **options)[-1].response
        assert front.client.responses.retrieve(response.id).output_text == said
        assert front.message(max_tokens=24, extra_body=options).content[0].text == said
        (embedded,) = LLM(args["embedding_model"]).embed(COUNT)
        found = front.client.embeddings.create(model=args["embedding_model"], input=[COUNT] * 70)
        expected = pytest.approx(embedded.outputs.embedding, abs=1e-6)
        assert [entry.embedding for entry in found.data] == [expected] * 70
    finally:
        front.client.close()


def test_a_cluster_that_cannot_be_joined_is_an_error(tiny_model, monkeypatch):
    from qspec_llm.cluster import runtime

    closed = f"127.0.0.1:{free_port()}"
    result = qspec("serve", tiny_model, "--port", 0, "--replicas", 1, "--ray-address", closed)
    assert_refused(result, "cannot join the Ray cluster", closed, "refused")

    monkeypatch.setattr(runtime, "CONNECT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for address, words in (
            (f"127.0.0.1:{silent.getsockname()[1]}", "does not answer as Ray"),
            (f"ray://{closed}", "HOST:PORT"),
            ("127.0.0.1", "HOST:PORT"),
            ("127.0.0.1:port", "HOST:PORT"),
        ):
            with pytest.raises(InputError, match=words), runtime.connected(address):
                pass


def test_only_replicas_need_ray(tiny_model, tmp_path):
    def run(*flags):
        command = ["-c", WITHOUT_RAY, "generate", tiny_model, "-i", "/dev/stdin", "--max-tokens", 1]
        command = [sys.executable, *map(str, (*command, *flags))]
        return subprocess.run(command, input="Hello", capture_output=True, text=True)

    assert run().returncode == 0
    assert_refused(run("--replicas", 2), "needs Ray", "'.[ray]'")
    assert_refused(run("--ray-address", "auto"), "needs --replicas")
