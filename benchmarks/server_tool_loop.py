"""How much of each earlier prompt a tool loop finds in the prefix cache, in each protocol.

python benchmarks/server_tool_loop.py

The client sends back what it was given, with a result for each call. Nothing here is timed.
"""

import argparse
import itertools
import json
from statistics import median

from server_process import MODEL, serving
from tables import header, row

from qspec_llm.bench.load import Endpoint
from qspec_llm.quantize.pipeline import builtin_text

PAGE_WORDS = 60
SCHEMA = {
    "type": "object",
    "properties": {"page": {"type": "integer", "minimum": 1, "maximum": 20}},
    "required": ["page"],
    "additionalProperties": False,
}
TOOL = {"name": "read_page", "description": "Gives one page of the book."}
SETTINGS = {"temperature": 0, "max_tokens": 256, "chat_template_kwargs": {"enable_thinking": False}}


def chat_turn(post, history, page):
    """Adds a call and its result to `history`. Returns the prompt's tokens, and the cached ones."""
    tool = {"type": "function", "function": TOOL | {"parameters": SCHEMA}}
    answer = post("/v1/chat/completions", messages=history, tools=[tool], tool_choice=tool)
    message, usage = answer["choices"][0]["message"], answer["usage"]
    call = message["tool_calls"][0]
    history += [message, {"role": "tool", "tool_call_id": call["id"], "content": page}]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def responses_turn(post, history, page):
    tool = {"type": "function", **TOOL, "parameters": SCHEMA}
    answer = post("/v1/responses", input=history, tools=[tool], tool_choice=tool)
    call, usage = answer["output"][-1], answer["usage"]
    history += answer["output"]
    history.append({"type": "function_call_output", "call_id": call["call_id"], "output": page})
    return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


def messages_turn(post, history, page):
    tools, choice = [TOOL | {"input_schema": SCHEMA}], {"type": "tool", "name": TOOL["name"]}
    answer = post("/v1/messages", messages=history, tools=tools, tool_choice=choice)
    result = {"type": "tool_result", "tool_use_id": answer["content"][-1]["id"], "content": page}
    history.append({"role": "assistant", "content": answer["content"]})
    history.append({"role": "user", "content": [result]})
    cached = answer["usage"]["cache_read_input_tokens"]
    return answer["usage"]["input_tokens"] + cached, cached


TURNS = {
    "/v1/chat/completions": chat_turn,
    "/v1/responses": responses_turn,
    "/v1/messages": messages_turn,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--turns", type=int, default=10)
    args = parser.parse_args()

    words = builtin_text().split()
    pages = [" ".join(words[n * PAGE_WORDS :][:PAGE_WORDS]) for n in range(args.turns)]
    with serving(args.model) as (url, _, _):

        def post(path, **body):
            with Endpoint(url).open(path, body | SETTINGS) as response:
                return json.load(response)

        header("Route", "Prompts, in tokens", "Least share cached", "Median")
        for path, turn in TURNS.items():
            # Each route has a conversation of its own, or it would find the others' pages.
            history = [
                {"role": "system", "content": f"You serve {path}. Use the tool."},
                {"role": "user", "content": "Read the book, a page at a time."},
            ]
            counts = [turn(post, history, page) for page in pages]
            shares = [
                min(cached / earlier, 1) for (earlier, _), (_, cached) in itertools.pairwise(counts)
            ]
            lengths = f"{counts[0][0]:,} to {counts[-1][0]:,}"
            row(f"`{path}`", lengths, f"{min(shares):.1%}", f"{median(shares):.1%}")


if __name__ == "__main__":
    main()
