"""Saves another tool's quantized model as it is once loaded, so that it is converted only once."""

from pathlib import Path

from rich.console import Console
from rich.progress import track

from qspec_llm.checkpoint.native.format import CONVERTED_FROM
from qspec_llm.checkpoint.native.writer import write_checkpoint
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.ngrams import open_table
from qspec_llm.models import build_program
from qspec_llm.text.tokenizer import Tokenizer


def save_converted(source: ModelAssets, destination: Path) -> None:
    assert source.text is not None and source.quantization is not None
    program, text = build_program(source.config), Tokenizer(source.text).assets
    record = dict(source.quantization)
    record[CONVERTED_FROM] = record.pop("tensor_types")
    with write_checkpoint(destination, source.permissions) as writer:
        for name, length in program.vectors().items():
            writer.add_vector(name, source.weights.vector(name, length))
        matrices = program.matrices().items()
        for name, shape in track(matrices, "Converting", console=Console(stderr=True)):
            writer.add_matrix(name, source.weights.matrix(name, shape))
        for table in program.ngram_tables:
            rows = open_table(source.weights, table.name, table.shape)
            writer.add_table(table.name, table.shape, rows)
        writer.finish(source.config, text, record)
