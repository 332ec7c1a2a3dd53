"""`qspec launch`, with a stand-in that reads its settings where the real agent does."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tomllib
from urllib.parse import urlsplit

import pytest
from helpers.commands import refusal

from qspec_llm.cli.agents import AGENTS, OPENCODE_SETTINGS, AgentTarget
from qspec_llm.core.errors import InputError

STAND_IN = """
import json, os, signal, sys, urllib.request

def say(value):
    print(json.dumps(value), flush=True)

def ask():
    body = {"model": given["ANTHROPIC_MODEL"], "max_tokens": 1}
    body["messages"] = [{"role": "user", "content": "Hi"}]
    headers = {"Content-Type": "application/json"}
    headers["Authorization"] = "Bearer " + given["ANTHROPIC_AUTH_TOKEN"]
    url = given["ANTHROPIC_BASE_URL"] + "/v1/messages"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)["role"]

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
given = json.load(open(sys.argv[2]))["env"]
say({"arguments": sys.argv[1:], "settings": given, "role": ask()})
signal.sigwait([signal.SIGINT])
say(ask())
sys.exit(int(sys.stdin.readline()))
"""
NAME = 'org/a "model" é🙂'


@pytest.fixture
def target(tmp_path):
    return AgentTarget("http://127.0.0.1:1", "sesame", NAME, 40_000, tmp_path)


def test_codex_gets_toml_on_its_command_line_and_the_key_elsewhere(target):
    arguments, environment = AGENTS["codex"].settings(target)
    config = tomllib.loads("\n".join(arguments[1::2]))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], provider["base_url"]) == (NAME, f"{target.url}/v1")
    assert config["model_auto_compact_token_limit"] < config["model_context_window"] == 40_000
    assert environment[provider["env_key"]] == "sesame" and "sesame" not in " ".join(arguments)


def test_opencode_keeps_the_users_inline_settings(target, monkeypatch):
    monkeypatch.setenv(OPENCODE_SETTINGS, '{"share": "disabled", "model": "cloud/large"}')
    config = json.loads(AGENTS["opencode"].settings(target).environment[OPENCODE_SETTINGS])
    provider, _, model = config["model"].partition("/")
    assert config["provider"][provider]["models"][model]["limit"]["context"] == 40_000
    assert (model, config["share"], config["small_model"]) == (NAME, "disabled", config["model"])
    monkeypatch.setenv(OPENCODE_SETTINGS, "{ // A comment")
    with pytest.raises(InputError, match=OPENCODE_SETTINGS):
        AGENTS["opencode"].settings(target)


def test_a_missing_agent_is_told_before_a_model_is_looked_for(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "npm install -g @openai/codex" in refusal("launch", "codex", "no model")
    assert "claude, codex, opencode" in refusal("launch", "emacs", "no model")


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("exit", 7), ("terminate", 143), ("kill", -9)])
def test_the_server_lasts_as_long_as_the_agent(tiny_model, tmp_path, ending, status):
    (home := tmp_path / "home").mkdir()
    (program := tmp_path / "claude").write_text(f"#!{sys.executable}{STAND_IN}")
    program.chmod(0o700)
    own = {"PATH": str(tmp_path), "HOME": str(home), "QSPEC_API_KEY": "sesame"}
    command = [sys.executable, "-m", "qspec_llm", "launch", "claude", str(tiny_model)]
    command += ["--max-model-len", "64", "--", "-p", "--threads", "two words"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | own, start_new_session=True, **pipes) as launch:
        try:
            told = json.loads(launch.stdout.readline())
            os.killpg(launch.pid, signal.SIGINT)  # As a terminal does for Ctrl-C.
            assert json.loads(launch.stdout.readline()) == told["role"] == "assistant"
            if ending == "exit":
                os.write(launch.stdin.fileno(), b"7\n")
            else:
                getattr(launch, ending)()
            assert launch.wait(60) == status
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launch.pid, signal.SIGKILL)
        assert b"POST" not in launch.stderr.read()
    settings = told["settings"]
    assert told["arguments"][2:] == ["-p", "--threads", "two words"]
    assert settings["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "64" and not list(home.iterdir())
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(settings["ANTHROPIC_BASE_URL"]).port))
