"""Runs a command inside the test's process, which saves starting Python each time."""

import shutil
import tempfile
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from qspec_llm import QSpecError
from qspec_llm.cli import app

THINKING_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n<think>\n{% endif %}"
    "{# The reasoning ends with </think>. #}"
)


def invoke(*arguments, input="", status=0):
    """The three streams are real files, since commands use their descriptors."""
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        files = {}
        for name in ("stdin", "stdout", "stderr"):
            files[name] = stack.enter_context(tempfile.TemporaryFile("w+", newline="\n"))
            patch.setattr(f"sys.{name}", files[name])
        files["stdin"].write(input)
        files["stdin"].seek(0)
        found = app(list(map(str, arguments)), standalone_mode=False) or 0
        for file in files.values():
            file.seek(0)
        stdout, stderr = files["stdout"].read(), files["stderr"].read()
        assert found == status, stderr
        return SimpleNamespace(stdout=stdout, stderr=stderr)


def refusal(*arguments, input=""):
    """The message that the user would get."""
    with pytest.raises(QSpecError) as caught:
        invoke(*arguments, input=input)
    return str(caught.value)


def thinking_model(tiny_model):
    """The same weights, with a template that opens the reasoning for them."""
    folder = tiny_model.with_name("thinking")
    if not folder.exists():
        shutil.copytree(tiny_model, folder)
        (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    return folder
