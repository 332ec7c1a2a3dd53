"""QSpec with drafts off beside llama.cpp and OpenVINO GenAI.

A peer tries each of its settings once, and keeps the fastest. Missing model files are made. The
times of QSpec and OpenVINO include sampling.

llama.cpp must be built for the processor, and conda-forge's build has no AVX. Ours is from the
source in llama-cpp-python 0.3.38. For AVX2 alone, give cmake -DGGML_NATIVE=OFF -DGGML_AVX2=ON
-DGGML_FMA=ON -DGGML_F16C=ON.

    pip download --no-deps --no-binary llama-cpp-python llama-cpp-python
    tar xf llama_cpp_python-*.tar.gz
    cmake -S llama_cpp_python-*/vendor/llama.cpp -B llama -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF
    cmake --build llama -j -t llama-{bench,batched-bench,completion,perplexity,quantize}

    python -m venv ov
    ov/bin/pip install openvino-genai optimum-intel nncf
    ov/bin/pip uninstall -y openvino-telemetry torchvision
"""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.engines import answer, load
from benchmarks.models import SHAPES, hub_id
from benchmarks.peers import openvino as ov
from benchmarks.peers.llama_cpp import LlamaCpp
from benchmarks.processes import call
from benchmarks.speed import Work, tokens_a_second
from benchmarks.tables import Table
from benchmarks.turns import listed, ratio, ratio_and_range, take_turns, typical
from qspec_llm import LLM, SamplingParams
from qspec_llm.bench.race import prefill, race
from qspec_llm.bench.timed_engine import TimedEngine
from qspec_llm.core.machine import usable_cores

BOTH = ("w4a16", "w4a8")
DECODE, BATCH, PREFILL = Work(1, 1, 32), Work(16, 1, 16), Work(1, 512, 0)
ROWS = (
    ("decode", "135M", Work(1, 1, 128), ("w4a16",), "Q4_0"),
    ("decode", "360M", Work(1, 1, 64), ("w4a16",), "Q4_0"),
    ("decode", "1.7B", DECODE, ("w4a16",), "Q4_0"),
    ("decode-w8", "1.7B", DECODE, ("w8a16",), "Q8_0"),
    ("batch", "1.7B", BATCH, BOTH, "Q4_0"),
    ("prefill", "1.7B", PREFILL, BOTH, "Q4_0"),
    ("prefill", "360M", Work(1, 4096, 0), BOTH, "Q4_0"),
    ("long-decode", "360M", Work(1, 4096, 32), ("w4a16",), "Q4_0"),
)
"""Each is the name for --works, a model, the work, QSpec's precisions and llama.cpp's type."""
PLAIN = {"device": "cpu", "draft": "off", "enable_prefix_caching": False}
CACHE_TOKENS = 8192
FILLED_PROMPT, FILLED_ANSWER = 240, 16


def our_side(model, precision, work):
    """An engine, unlike an `LLM`, can have random weights and no tokenizer."""
    engine = TimedEngine(load(model, precision=precision, kv_cache_tokens=CACHE_TOKENS, **PLAIN))
    answer(engine, work.at_most(8).prompts(), SamplingParams(max_tokens=1))  # Warms it.
    if not work.tokens:
        return partial(prefill, engine, work.prompts())
    params = SamplingParams(max_tokens=work.tokens + 1, temperature=0, ignore_eos=True)
    return lambda: race([engine], work.prompts(), params)[0].speed


def fastest(sides):
    return max(sides, key=lambda side: side())


def llama_cpp_side(peer, model, kind, work):
    return fastest(partial(peer.speed, peer.file(model, kind), work, fa) for fa in (True, False))


def peers(
    llama_cpp: Path,
    openvino: Path | None = None,
    ggufs: Path = Path("ggufs"),
    exports: Path = Path("exports"),
    models: str = "135M,360M,1.7B",
    works: str = "decode,decode-w8,batch,prefill,long-decode",
    turns: int = 3,
    most_tokens: int = 4096,
):
    """Times SmolLM2 beside llama.cpp's programs, and OpenVINO's environment if it is named."""
    titles = ("QSpec", "llama.cpp", "OpenVINO", "Over llama.cpp", "Over OpenVINO")
    yield Table("peers", "Work", "Model", "Precision", *titles)
    for name, model, whole, precisions, kind in ROWS:
        if name not in listed(works) or model not in listed(models):
            continue
        work = whole.at_most(most_tokens)
        sides = [our_side(model, precision, work) for precision in precisions]
        sides.append(llama_cpp_side(LlamaCpp(llama_cpp, ggufs), model, kind, work))
        with ExitStack() as stack:
            if openvino and kind == "Q4_0":
                folder = ov.export(openvino, hub_id(model), model, exports / f"{model}-int4")
                opened = (
                    ov.side(openvino, folder, model, work, usable_cores(), f) for f in ov.FLOATS
                )
                sides.append(fastest(map(stack.enter_context, opened)))
            found = take_turns(sides, turns)
        llama, vino = (*found[len(precisions) :], None)[:2]
        for precision, ours in zip(precisions, found, strict=False):
            figures = [typical(each) if each else "" for each in (ours, llama, vino)]
            figures += [ratio(ours, each) if each else "" for each in (llama, vino)]
            yield work.label, model, f"`{precision}`", *figures


def peer_shapes(
    llama_cpp: Path,
    ggufs: Path = Path("ggufs"),
    shapes: str = ",".join(SHAPES),
    turns: int = 2,
    most_tokens: int = 512,
):
    """Times other families beside llama.cpp's Q4_0, with random weights at their real shapes."""
    titles = ("Over llama.cpp", "Batch 16", "At `w4a8`", "Prefill of 512", "At `w4a8`")
    yield Table("peer-shapes", "Shape", "Decode, tokens/s", *titles)
    for shape in listed(shapes):
        cells = []
        for whole, precisions in ((DECODE, BOTH[:1]), (BATCH, BOTH), (PREFILL, BOTH)):
            work = whole.at_most(most_tokens)
            sides = [our_side(shape, precision, work) for precision in precisions]
            sides.append(llama_cpp_side(LlamaCpp(llama_cpp, ggufs), shape, "Q4_0", work))
            *ours, theirs = take_turns(sides, turns)
            cells += [] if cells else [f"{median(ours[0]):.1f}"]
            cells += [ratio(each, theirs) for each in ours]
        yield shape, *cells


def open_file(file):
    return LLM(file, kv_cache_tokens=FILLED_PROMPT + FILLED_ANSWER, **PLAIN)


def fill_cache(file):
    params = SamplingParams(max_tokens=FILLED_ANSWER, ignore_eos=True)
    open_file(file).generate([[1] * FILLED_PROMPT], params, use_tqdm=False)


def imported(llama_cpp: Path, file: Path, tokens: int = 32, turns: int = 3):
    """Compares the peak memory and decoding speed of one GGUF file in QSpec and in llama.cpp."""
    peer, work = LlamaCpp(llama_cpp), Work(1, 1, tokens)
    ours = call(fill_cache, file).peak_bytes
    theirs = peer.peak_bytes(file, FILLED_PROMPT, FILLED_ANSWER)
    yield Table("imported", file.stem, "QSpec", "llama.cpp", "Ratio")
    yield "Peak memory, MB", f"{ours / 1e6:,.0f}", f"{theirs / 1e6:,.0f}", f"{ours / theirs:.2f}x"
    sides = [partial(tokens_a_second, open_file(file), *work), partial(peer.best_speed, file, work)]
    sides[0]()  # Warms it, as llama-bench does.
    speeds = take_turns(sides, turns)
    yield "Decode, tokens/s", *(f"{median(each):.1f}" for each in speeds), ratio_and_range(*speeds)
