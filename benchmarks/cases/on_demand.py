"""A server of several models: the time that a switch takes, and memory over many switches."""

import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.models import hub_id, tiny_checkpoint
from benchmarks.processes import serving
from benchmarks.tables import Table
from benchmarks.turns import listed, ratio, ratios, take_turns, typical
from benchmarks.workloads import user
from qspec_llm.api.loading import cached_checkpoint, load_model
from qspec_llm.bench.load import events

QUESTION = user("Why is the sky blue?")


def ask(server, model, **fields):
    options = {"num_predict": 1, "temperature": 0} | fields.pop("options", {})
    body = {"model": str(model), "messages": QUESTION, "stream": False, "options": options}
    return server.post("/api/chat", **body, **fields)


def start_seconds(model):
    start = time.perf_counter()
    with serving(model) as server:
        ask(server, model)
        return time.perf_counter() - start


def switch_seconds(server, other, model):
    """The other model is unloaded within the time, as when memory is short."""
    ask(server, other)
    start = time.perf_counter()
    server.post("/api/chat", model=other, keep_alive=0)
    reply = ask(server, model)
    seconds = time.perf_counter() - start
    server.post("/api/chat", model=model, keep_alive=0)
    assert reply["load_duration"]
    return seconds


def switching(models: str = "135M,360M,1.7B", turns: int = 3):
    """Times a first token after a switch from the model before it, and after a server's start."""
    names = list(map(hub_id, listed(models)))
    yield Table("switching", "Model", "Starting a server, s", "Switching, s", "Times sooner")
    with serving(*names) as server:
        for at, model in enumerate(names):
            sides = [
                partial(start_seconds, model),
                partial(switch_seconds, server, names[at - 1], model),
            ]
            sides[1]()  # It has been run before, and its files are in the system's cache.
            started, switched = take_turns(sides, turns)
            yield (
                model.rpartition("/")[2],
                typical(started),
                typical(switched),
                ratio(started, switched),
            )


def decode_speeds(server, models, seconds):
    """Streams from each model at once, and returns the tokens a second of each."""

    def speed(model):
        body = {"model": model, "prompt": "Once", "max_tokens": -1, "ignore_eos": True}
        with server.open("/v1/completions", body | {"stream": True}) as response:
            end = time.perf_counter() + seconds
            arrivals = itertools.takewhile(lambda _: time.perf_counter() < end, events(response))
            return sum(1 for _ in arrivals) / seconds

    with ThreadPoolExecutor(len(models)) as pool:
        return list(pool.map(speed, models))


def two_at_once(models: str = "135M,360M", seconds: float = 1.5, turns: int = 3):
    """Times two models that decode at once on the same cores, over each one's speed alone."""
    first, second = names = list(map(hub_id, listed(models)))
    yield Table("two-at-once", *listed(models), "Together")
    with serving(*names, "--draft", "off") as server:
        groups = ([first], [second], names)
        sides = [partial(decode_speeds, server, group, seconds) for group in groups]
        take_turns(sides[:2], 1)  # Loads both.
        turned = zip(*take_turns(sides, turns), strict=True)
        shares = [ratios(both, one + other) for one, other, both in turned]
        yield tuple(
            f"{median(each):.0%}" for each in (*zip(*shares, strict=True), map(sum, shares))
        )


def switching_memory(model: str = "135M", switches: int = 200, tokens: int = 8):
    """Measures a server's memory over many switches among three copies of a model.

    Each request has a new grammar. With the model `tiny`, whose weights are next to nothing, all
    that a switch leaves behind is easiest to see.
    """
    with tempfile.TemporaryDirectory() as folder:
        if model == "tiny":
            checkpoint = tiny_checkpoint(Path(folder))
        else:
            load_model(hub_id(model))
            checkpoint = cached_checkpoint(hub_id(model))
        copies = [Path(folder) / name for name in "abc"]
        for copy in copies:
            copy.symlink_to(checkpoint)
        yield Table(
            "switching-memory", "Switches", "Resident, MiB", "Of the first", "Threads", "Open files"
        )
        with serving(*copies) as server:
            process, first = server.process, None
            for count, (before, copy) in zip(
                range(1, switches + 1), itertools.pairwise(itertools.cycle(copies)), strict=False
            ):
                server.post("/api/chat", model=str(before), keep_alive=0)
                form = {"type": "object", "required": [f"key {count}"]}
                ask(server, copy, format=form, options={"num_predict": tokens})
                if count in (3, switches // 2, switches):
                    family = [process, *process.children(recursive=True)]
                    resident = sum(each.memory_info().rss for each in family)
                    first = first or resident
                    counts = process.num_threads(), process.num_fds()
                    yield count, f"{resident / 2**20:.0f}", f"{resident / first:.1%}", *counts
