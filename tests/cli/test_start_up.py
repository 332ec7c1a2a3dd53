"""What the quick commands import, and the flags that every command shares."""

import subprocess
import sys
from dataclasses import fields
from importlib import metadata

import pytest
import typer
from commands import invoke

from qspec_llm.cli import app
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


@pytest.mark.parametrize("arguments", ["--help", "--version", "list", "serve -h"])
def test_no_model_library_is_imported(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "qspec_llm", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in modules
    assert not modules & MODEL_LIBRARIES
    assert not [name for name in modules if name.startswith("qspec_llm.backends")]


def test_version_and_short_help():
    assert invoke("--version").stdout == f"qspec {metadata.version('qspec-llm')}\n"
    assert invoke("-h").stdout == invoke("--help").stdout


@pytest.mark.parametrize("name", ["generate", "chat", "serve", "run-batch", "bench", "eval"])
def test_every_engine_option_is_a_flag(name):
    command = typer.main.get_command(app).commands[name]
    assert {member.name for member in fields(EngineOptions)} <= {p.name for p in command.params}
