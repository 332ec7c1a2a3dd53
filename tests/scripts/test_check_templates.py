"""The developers' check of chat templates passes sound ones, and names what is wrong in others."""

import json
import runpy
from pathlib import Path

import pytest
from helpers import harmony
from helpers.chat_families import TEMPLATES
from helpers.templates import LIST_TOOLS, turns

from qspec_llm.chat.prompt import writer

main = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "check_templates.py"))["main"]


def test_sound_templates_pass(tmp_path, capsys):
    (tmp_path / "a.jinja").write_text(TEMPLATES["gemma4"])
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATES["qwen3.5"]})
    )
    (tmp_path / "b.jinja").write_text(harmony.TEMPLATE)
    assert main([str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith("3 of 3 templates pass\n")


def test_a_call_that_is_not_read_back_fails(tmp_path, capsys):
    calls = "{% for c in m.tool_calls %}<tool_call>{{ c.function.values() | list }}{% endfor %}"
    (tmp_path / "a.jinja").write_text(LIST_TOOLS + turns("{{ m.content }}" + calls))
    assert main([str(tmp_path)]) == 1
    assert "round_trip" in capsys.readouterr().out


def test_it_notices_when_the_chat_layer_stops_helping(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(writer.PromptWriter, "_fitted", lambda self, inputs: inputs)
    monkeypatch.setattr(writer.PromptWriter, "_ends_well", lambda *_: True)
    monkeypatch.setattr(writer.TracedInputs, "is_in_order", lambda *_: True)
    (tmp_path / "a.jinja").write_text(TEMPLATES["gemma4"])
    assert main([str(tmp_path)]) == 1
    printed = capsys.readouterr().out
    for fault in (
        "out of order: the order is",
        "a call: the prompt ends",
        "schemas: the prompt lacks",
    ):
        assert fault in printed


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path)])
