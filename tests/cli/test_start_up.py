"""What the quick commands import, and the flags that every command shares."""

import subprocess
import sys
from dataclasses import fields
from importlib import metadata

import pytest
import typer
from helpers.commands import invoke

from qspec_llm.api.loading import load_model
from qspec_llm.cli import make_app
from qspec_llm.core.options import EngineOptions

MODEL_LIBRARIES = {
    "fastapi",
    "gguf",
    "huggingface_hub",
    "jinja2",
    "llguidance",
    "lm_eval",
    "ml_dtypes",
    "numpy",
    "prompt_toolkit",
    "ray",
    "safetensors",
    "tokenizers",
    "torch",
    "transformers",
    "uvicorn",
}
NEEDED_TO_GENERATE = {"huggingface_hub", "numpy", "safetensors", "tokenizers"}
"""Only the constants of the hub's library are needed."""
NOT_NEEDED_TO_GENERATE = (MODEL_LIBRARIES - NEEDED_TO_GENERATE) | {
    "argparse",
    "asyncio",
    "concurrent.futures",
    "filelock",
    "importlib.metadata",
    "httpx",
    "pydantic",
    "rich",
    "tqdm",
    "qspec_llm.backends.reference.backend",
    "qspec_llm.checkpoint.foreign",
    "qspec_llm.checkpoint.gguf.families",
    "qspec_llm.checkpoint.store.prefixes",
    "qspec_llm.cli.serve",
    "qspec_llm.engine.speculation.block",
    "qspec_llm.engine.speculation.draft_model",
    "qspec_llm.engine.speculation.fitted_head",
    "qspec_llm.engine.speculation.head",
    "qspec_llm.quantize",
}


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "qspec_llm", *arguments]
    result = subprocess.run(command, input="", capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize("arguments", ["--help", "--version", "list", "serve -h"])
def test_no_model_library_is_imported(arguments):
    modules = imported_by(*arguments.split())
    assert "typer" in modules
    assert not modules & MODEL_LIBRARIES
    assert not [name for name in modules if name.startswith("qspec_llm.backends")]


@pytest.mark.parametrize("chat", [[], ["--chat"]])
def test_a_cached_model_answers_with_few_libraries(tiny_model, chat):
    load_model(str(tiny_model))
    modules = imported_by(
        "generate", tiny_model, "-p", "a", "--max-tokens=1", "--device=cpu", *chat
    )
    assert "tokenizers" in modules
    assert not modules & NOT_NEEDED_TO_GENERATE


def test_version_and_short_help():
    assert invoke("--version").stdout == f"qspec {metadata.version('qspec-llm')}\n"
    assert invoke("-h").stdout == invoke("--help").stdout


@pytest.mark.parametrize("name", ["generate", "chat", "serve", "run-batch", "bench", "eval"])
def test_every_engine_option_is_a_flag(name):
    command = typer.main.get_command(make_app()).commands[name]
    assert {member.name for member in fields(EngineOptions)} <= {p.name for p in command.params}
