"""GGUF files of each small type beside llama.cpp: random blocks at SmolLM2-1.7B's shape."""

import json
import re
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.models import hub_id
from benchmarks.peers.gguf_writer import Type, stored_type, write_random_gguf
from benchmarks.peers.llama_cpp import LlamaCpp
from benchmarks.processes import QUESTION, call, first_output_seconds
from benchmarks.speed import Work, tokens_a_second
from benchmarks.tables import Table
from benchmarks.turns import listed, ratio, take_turns, typical
from benchmarks.workloads import user
from qspec_llm import LLM
from qspec_llm.api.loading import open_model
from qspec_llm.chat.turns import Chat
from qspec_llm.text.tokenizer import Tokenizer

SHAPE = {
    "model_type": "llama",
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 8192,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LAYERS = 24
MIXES = {
    "Q2_K": ("Q2_K", "Q3_K", r"attn_v|attn_output|ffn_down"),
    "Q3_K_M": ("Q3_K", "Q4_K", r"attn_v|attn_output|ffn_down"),
    "Q4_K_M": ("Q4_K", "Q6_K", r"[02468]\.(attn_v|ffn_down)"),
}
"""Much as in llama.cpp's files of these names: the usual type, a larger one, and what takes it."""
KINDS = "Q2_K,Q3_K_M,IQ1_S,IQ1_M,IQ2_XXS,IQ2_XS,IQ2_S,IQ3_XXS,IQ3_S,MXFP4"
CONTEXT, WARM_UP_TOKENS = 256, 4


def write_file(kind, layers, path):
    """Every layer of a type that is no mix has that type. The embedding is always Q6_K."""
    usual, larger, pattern = MIXES.get(kind, (kind, kind, ""))

    def type_of(name, shape, tied):
        found = stored_type(name, shape, tied)
        return Type[larger if re.search(pattern, name) else usual] if found == Type.Q4_0 else found

    text = open_model(hub_id("135M")).text
    write_random_gguf(SHAPE | {"num_hidden_layers": layers}, path, type_of, text)


def decode(file, tokens):
    """Runs in a process of its own, as llama.cpp does, so that its peak memory is known."""
    llm = LLM(file, device="cpu", draft="off", enable_prefix_caching=False, kv_cache_tokens=CONTEXT)
    tokens_a_second(llm, 1, 1, WARM_UP_TOKENS)
    print(json.dumps([tokens_a_second(llm, 1, 1, tokens), llm._engine.backend.weight_bytes]))


def gguf_types(
    llama_cpp: Path, kinds: str = KINDS, layers: int = LAYERS, tokens: int = 24, turns: int = 2
):
    """Compares memory and decoding with llama.cpp's on files of 1 to 4 bits, which it makes."""
    peer, work = LlamaCpp(llama_cpp), Work(1, 1, tokens)
    memory = ("File, MB", "Weights, over the file", "Peak memory, over llama.cpp")
    yield Table("gguf-types", "Type", *memory, "Decode, tokens/s", "Over llama.cpp")
    for kind in listed(kinds):
        with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
            write_file(kind, layers, path := Path(file.name))
            sides = [partial(call, decode, path, tokens), partial(peer.speed, path, work, True)]
            runs, theirs = take_turns(sides, turns)
            ours, held = zip(*(json.loads(run.stdout) for run in runs), strict=True)
            peak = runs[0].peak_bytes / peer.peak_bytes(path, 1, WARM_UP_TOKENS)
            size = path.stat().st_size
        sizes = f"{size / 1e6:,.0f}", f"{held[0] / size:.2f}x", f"{peak:.2f}x"
        yield kind, *sizes, typical(ours), ratio(ours, theirs)


def gguf_start_up(llama_cpp: Path, kind: str = "Q4_K_M", layers: int = LAYERS, turns: int = 5):
    """Times the first token from a GGUF file that has been run before, beside llama.cpp."""
    peer, quickest = LlamaCpp(llama_cpp), ("--no-warmup", "--no-repack", "-c", CONTEXT)
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        write_file(kind, layers, Path(file.name))
        tokenizer = Tokenizer(open_model(file.name).text)
        prompt = tokenizer.decode(Chat(tokenizer).encode(user(QUESTION)), skip_special_tokens=False)
        theirs = partial(peer.first_output_seconds, file.name, prompt)
        sides = {
            "`qspec generate`": partial(first_output_seconds, file.name),
            "`llama-completion`": theirs,
            f"With `{' '.join(map(str, quickest))}`": partial(theirs, *quickest),
        }
        take_turns(list(sides.values()), 1)
        found = take_turns(list(sides.values()), turns)
    yield Table("gguf-start-up", f"1.7B, {kind}", "First output, s")
    for name, seconds in zip(sides, found, strict=True):
        yield name, f"{median(seconds):.2f}"
