"""What the server adds to the engine's time, and how it shares the engine among clients."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.models import hub_id
from benchmarks.processes import serving
from benchmarks.tables import Table
from benchmarks.turns import listed, ratio_and_range, ratios, take_turns, typical
from benchmarks.workloads import short_questions, user
from qspec_llm import LLM, SamplingParams

ROUTES = {
    "Completions": ("/v1/completions", "prompt"),
    "Chat completions": ("/v1/chat/completions", "messages"),
    "Responses": ("/v1/responses", "input"),
    "Messages": ("/v1/messages", "messages"),
}


def streamed_tokens(server, path, body):
    usage = {}
    with server.open(path, body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                usage = event.get("response", event).get("usage") or usage
    return usage.get("completion_tokens") or usage["output_tokens"]


def api_speed(llm, chats, settings):
    start = time.perf_counter()
    llm.chat(chats, SamplingParams(**settings), use_tqdm=False)
    return len(chats) * settings["max_tokens"] / (time.perf_counter() - start)


def route_speed(server, path, field, chats, settings, read=streamed_tokens):
    if field == "prompt":
        chats = [server.post("/tokenize", messages=chat)["tokens"] for chat in chats]
    usage = {"stream_options": {"include_usage": True}} if "completions" in path else {}
    bodies = [{field: chat, "stream": True, **settings, **usage} for chat in chats]
    with ThreadPoolExecutor(len(bodies)) as pool:
        start = time.perf_counter()
        tokens = sum(pool.map(partial(read, server, path), bodies))
        return tokens / (time.perf_counter() - start)


def server_speed(
    data: Path, model: str = "360M", clients: str = "1,16", tokens: int = 32, turns: int = 5
):
    """Times each protocol's streams against the Python API, with no drafts or prefix cache."""
    settings = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    llm = LLM(hub_id(model), draft="off", enable_prefix_caching=False)
    yield Table("server-speed", "Clients", *ROUTES)
    with serving(hub_id(model), "--draft", "off", "--no-enable-prefix-caching") as server:
        for count in listed(clients, int):
            chats = list(map(user, short_questions(data, 16)[:count]))
            sides = [partial(api_speed, llm, chats, settings)]
            sides += [partial(route_speed, server, *r, chats, settings) for r in ROUTES.values()]
            take_turns(sides[:2], 1)  # Warms both engines.
            direct, *served = take_turns(sides, turns)
            yield count, *(f"{median(ratios(speeds, direct)):.0%}" for speeds in served)


def ollama_tokens(server, path, body):
    with server.open(path, body) as response:
        return [json.loads(line) for line in response][-1]["eval_count"]


def ollama_speed(model: str = "135M", clients: str = "1,16", tokens: int = 64, turns: int = 7):
    """Times streams through Ollama's chat against OpenAI's, with no drafts or prefix cache."""
    settings = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    yield Table("ollama-speed", "Clients", "OpenAI's, tokens/s", "Ollama's", "Ratio")
    with serving(hub_id(model), "--draft", "off", "--no-enable-prefix-caching") as server:
        for count in listed(clients, int):
            chats = [user(f"Tell me about the number {number}.") for number in range(count)]
            sides = [
                partial(route_speed, server, path, "messages", chats, settings, read)
                for path, read in (
                    ("/v1/chat/completions", streamed_tokens),
                    ("/api/chat", ollama_tokens),
                )
            ]
            take_turns(sides, 1)  # Warms the engine.
            openai, ollama = take_turns(sides, turns)
            yield count, typical(openai), typical(ollama), ratio_and_range(ollama, openai)


def second_client(
    model: str = "135M", prompts: str = "128,1024", slots: int = 8, tokens: int = 16, count: int = 9
):
    """Counts the steps that one token for a second client waits behind a request of many prompts.

    With drafts off and every slot taken, a step makes SLOTS tokens, so the server's count of tokens
    gives the steps. They include those that pass while that count is read.
    """
    ask = {"temperature": 0, "ignore_eos": True}
    yield Table("second-client", "Prompts ahead", "Steps, median", "At most", "Wait, ms")
    for ahead in listed(prompts, int):
        flags = ("--draft", "off", "--max-num-seqs", slots, "--max-queue", 2 * ahead)
        flags += ("--shutdown-timeout", 0)  # The large request need not run to its end.
        with ThreadPoolExecutor(1) as pool, serving(hub_id(model), *flags) as server:

            def generated(server=server):
                return server.metrics()["generation_tokens_total"]

            many = [[1000 + number] for number in range(ahead)]
            large = pool.submit(
                server.post, "/v1/completions", prompt=many, max_tokens=tokens, **ask
            )
            while not generated() and not large.done():
                time.sleep(0.01)
            steps, waits = [], []
            for number in itertools.takewhile(
                lambda _, large=large: not large.done(), range(count)
            ):
                before, start = generated(), time.perf_counter()
                server.post("/v1/completions", prompt=[100 + number], max_tokens=1, **ask)
                waits.append(time.perf_counter() - start)
                steps.append((generated() - before) / slots)
            if large.done():
                large.result()
        yield (
            f"{ahead:,}",
            f"{median(steps):.1f}",
            f"{max(steps):.1f}",
            f"{1e3 * median(waits):.0f}",
        )
