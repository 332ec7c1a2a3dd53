"""Runs commands and servers in processes of their own, and measures them."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from qspec_llm.bench.load import Endpoint, run_load

QSPEC = (sys.executable, "-m", "qspec_llm")
QUESTION = "Why is the sky blue?"
MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


class Finished(NamedTuple):
    seconds: float
    processor_seconds: float
    peak_bytes: int
    """It is never less than the peak of this process, so measure before loading a model here."""
    stdout: str
    stderr: str


def run(*command):
    """Ends the benchmark with the command's messages if it fails."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        start, words = time.perf_counter(), list(map(str, command))
        with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=out, stderr=log) as child:
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0)
        log.seek(0)
        if status:
            sys.exit(f"{log.read()}{' '.join(words)} failed")
        busy = usage.ru_utime + usage.ru_stime
        return Finished(seconds, busy, usage.ru_maxrss * MAXRSS_BYTES, out.read(), log.read())


def call(function, *arguments):
    """Runs a function of a benchmark's module in a new process. Paths arrive as strings."""
    code = f"from {function.__module__} import {function.__name__} as f; import json, sys"
    code += "; f(*json.loads(sys.argv[1]))"
    return run(sys.executable, "-c", code, json.dumps(arguments, default=str))


def first_output_seconds(model, *flags, qspec=QSPEC):
    """The time from the start of `qspec generate --chat` to its first character."""
    command = [*qspec, "generate", model, "--chat", "--no-stdin", "-p", QUESTION]
    return seconds_to_output(*command, "--max-tokens", 2, *flags)


def seconds_to_output(*command):
    # pip compiles what it installs. Here every command gets bytecode, however it was installed.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), env=environment, **pipes) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        _, log = process.communicate()
    if process.returncode:
        sys.exit(log.decode())
    return seconds


class Server(NamedTuple):
    url: str
    process: psutil.Popen
    log: Path

    def open(self, path, body=None):
        return Endpoint(self.url).open(path, body)

    def post(self, path, **body):
        with self.open(path, body) as response:
            return json.load(response)

    def metrics(self):
        with self.open("/metrics") as response:
            found = re.findall(r"(?m)^qspec:(\w+)\S* (\S+)$", response.read().decode())
        return {name: float(value) for name, value in found}


@contextlib.contextmanager
def serving(model, *flags, qspec=QSPEC):
    command = list(map(str, [*qspec, "serve", model, "--port", 0, *flags]))
    with tempfile.NamedTemporaryFile() as file, psutil.Popen(command, stderr=file) as process:
        log = Path(file.name)
        try:
            while not (found := re.search(r" at (http://\S+)\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.01)
            yield Server(found[1], process, log)
        finally:
            if process.poll() is None:
                process.terminate()


def streaming(server, prompts, tokens):
    """Streams a greedy completion to one client for each prompt, and returns the load's report."""
    sizes = {"clients": len(prompts), "requests": len(prompts), "max_tokens": tokens}
    report = run_load(server.url, model=None, prompts=prompts, temperature=0, api_key=None, **sizes)
    if report.failed:
        sys.exit(report.first_error)
    return report


@contextlib.contextmanager
def repeating(action, pause):
    """Yields the list of what `action` returns, while another thread calls it again and again."""
    results, done = [], threading.Event()

    def repeat():
        results.append(action())
        while not done.wait(pause):
            results.append(action())

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield results
        finally:
            done.set()
            running.result()
