"""How much of what people download is of a family that loads, by the catalogue inside llmfit.

It does not check each repository's files, and it counts vision models, of which only the text model
runs. To get the catalogue, run `pip install --target llmfit llmfit`.
"""

import json
import re
from collections import Counter
from pathlib import Path

from benchmarks.tables import Table
from qspec_llm.models import architectures

CATALOGUE = re.compile(rb'\[\s*\{\s*"name": "[^"]*",\s*"provider": ')
GENERATIVE = ("text-generation", "image-text-to-text", "any-to-any", "unknown")
"""The catalogue's other tasks are speech and embeddings."""
PARTLY = ("granitemoehybrid",)
"""Only some models of these types load, so none of them is counted."""
SIZES = {"0.3B to 40B": (0.3e9, 40e9), "Up to 40B": (0, 40e9)}
"""Most downloads of the smallest models are of GPT-2, OPT and Pythia."""
NAMED_GAPS = 4


def catalogue(program):
    """It is JSON in the middle of the program."""
    data = program.read_bytes()
    if not (found := CATALOGUE.search(data)):
        raise SystemExit(f"{program} holds no catalogue of models; name llmfit's own program")
    return json.JSONDecoder().raw_decode(data[found.start() :].decode(errors="replace"))[0]


def downloads(llmfit: Path):
    """Counts the share of downloads whose family loads, given the program `llmfit` from PyPI."""
    models = [model for model in catalogue(llmfit) if model.get("pipeline_tag") in GENERATIVE]
    loaded = architectures().keys() - PARTLY
    yield Table("downloads", "Parameters", "Share that loads", "Largest families that we lack")
    for label, (least, most) in SIZES.items():
        counts = Counter()
        for model in models:
            if least <= (model.get("parameters_raw") or 0) <= most:
                kind = str(model.get("architecture")).removesuffix("_text")
                counts[kind] += model.get("hf_downloads") or 0
        shares = {kind: count / counts.total() for kind, count in counts.most_common()}
        total = sum(shares.get(kind, 0) for kind in loaded)
        gaps = [f"`{kind}` {share:.1%}" for kind, share in shares.items() if kind not in loaded]
        yield label, f"{total:.1%}", ", ".join(gaps[:NAMED_GAPS])
