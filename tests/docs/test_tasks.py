"""The commands and Python examples of the README and the task pages run, in the page's order.

They run in a folder where each hub id that they name is a tiny random model.
"""

import json
import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path
from string import Template

import pytest
import typer
from helpers import training
from helpers.commands import invoke
from helpers.embedding_model import save_embedding_model
from helpers.eval_data import write_data
from helpers.server import serve
from markdown_it import MarkdownIt

from qspec_llm.cli import make_app

ROOT = Path(__file__).parents[2]
TASKS = ("start", "drafts", "server", "batch", "python", "tools", "quantization", "evaluation")
PAGES = ["README.md", *(f"docs/{name}.md" for name in (*TASKS, "deployment", "cuda"))]
NOT_RUN = {
    r"^(pip|docker|make) ": "installs or builds; .ci/check-install covers pip",
    r"^ray |--replicas ": "starts Ray, which tests/cluster covers",
    r"--device cuda|^python \w+/gpu": "needs a GPU",
    r"^qspec launch ": "needs the agent's own program",
}
"""Commands that cannot run here, and why. The flags of those that are qspec's are still parsed."""
BUDGETS = {
    "generate": ("--max-tokens", 24),
    "chat": ("--max-tokens", 8),
    "train-draft": ("--minutes", 0.08, "--threads", 1),
    "bench": ("--tokens", 4, "--repeats", 1),
    "quantize": ("--calibration-tokens", 512),
    "eval": ("--data", "data", "--limit", 1),
    "study": ("--data", "data", "--minutes", 0.0001),
}
"""These follow a command's own flags, and so override them."""
ADDRESS = "http://127.0.0.1:8000"
BODY = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
REQUEST = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": BODY}
FILES = {
    "notes.txt": "The meeting is on Friday.",
    "reviews.csv": "review\nThe soup was cold.\nA fine meal.\n",
    "prompts.jsonl": json.dumps({"prompt": "Two teas, please."}),
    "order.json": json.dumps({"type": "object", "properties": {"item": {"const": "tea"}}}),
    "requests.jsonl": json.dumps(REQUEST),
}


class Reader:
    """Follows a page. Its variables and its last server outlast the block that made them."""

    def __init__(self, servers):
        self.servers, self.address = servers, ADDRESS
        self.variables, self.names = {}, {"__name__": "__main__"}

    def python(self, block):
        # A default address must never reach whatever else listens there.
        assert self.address != ADDRESS or ADDRESS not in block
        exec(block.replace(ADDRESS, self.address), self.names)

    def sh(self, block):
        for line in block.replace("\\\n", "").splitlines():
            words = shlex.split(Template(line).substitute(self.variables), comments=True)
            if len(words) == 1 and "=" in words[0]:
                self.variables.update([words[0].split("=")])
            elif words and not any(re.search(pattern, line) for pattern in NOT_RUN):
                self.run(words)
            elif "qspec" in words[:1] or words[:2] == ["docker", "run"]:
                name, *arguments = words[words.index("qspec") + 1 :]
                typer.main.get_command(make_app()).commands[name].make_context(name, arguments)

    def run(self, words):
        piped = "Hello\n" if words[1] == "chat" else ""
        if words[0] == "cat" and words[2] == "|":
            piped, words = Path(words[1]).read_text(), words[3:]
        program, name, *arguments = words
        assert program == "qspec", f"{program} is neither run nor listed in NOT_RUN"
        if name == "serve":
            self.servers.close()
            self.address = self.servers.enter_context(serve(*arguments)).url
            return
        if name == "ps" or "--url" in arguments:
            assert self.address != ADDRESS
            arguments += ["--url", self.address]
        invoke(name, *arguments, *BUDGETS.get(name, ()), input=piped)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs(page, tiny_model, tmp_path, monkeypatch):
    text = (ROOT / page).read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QSPEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    training.script_clock(monkeypatch)
    write_data(tmp_path / "data")
    for name, content in FILES.items():
        Path(name).write_text(content)
    for model in map(Path, set(re.findall(r"(?:HuggingFaceTB|Qwen)/[\w.-]+\w", text))):
        model.parent.mkdir(exist_ok=True)
        if "Embedding" in model.name:
            save_embedding_model(model)
        else:
            shutil.copytree(tiny_model, model)

    blocks = [t for t in MarkdownIt().parse(text) if t.info in ("sh", "python")]
    assert blocks
    with ExitStack() as servers, training.one_thread():
        reader = Reader(servers)
        for block in blocks:
            getattr(reader, block.info)(block.content)
