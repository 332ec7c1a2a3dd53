"""A typed cell reaches a prompt as a person would see it, whichever program stored it."""

import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from qspec_llm.batch.inputs.options import InputOptions
from qspec_llm.batch.inputs.prompts import read_prompts
from qspec_llm.batch.inputs.template import PromptTemplate
from qspec_llm.core.errors import InputError

BOTH = InputOptions(template=PromptTemplate("{review} {price}"))


def prompts(path, options=BOTH):
    return [record.prompt for record in read_prompts(path, options)]


def test_parquet_text_stored_as_bytes_and_narrow_floats(tmp_path):
    path, prices = tmp_path / "in.parquet", pa.array([0.1, None, float("inf")], pa.float32())
    pq.write_table(pa.table({"review": ["Caf\u00e9".encode(), b"B", b"C"], "price": prices}), path)
    assert prompts(path) == ["Caf\u00e9 0.1", "B ", "C Infinity"]
    assert prompts(path, InputOptions("review")) == ["Caf\u00e9", "B", "C"]
    pq.write_table(pa.table({"review": [b"\x89PNG"], "price": [1]}), path)
    with pytest.raises(InputError, match=r"line 1: .*not UTF-8"):
        prompts(path)


def test_a_whole_number_stored_with_a_point(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "plain.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["review", "Fine"])
        sheet.write_column(0, 1, ["price", 1001])
    with (
        zipfile.ZipFile(tmp_path / "plain.xlsx") as plain,
        zipfile.ZipFile(tmp_path / "in.xlsx", "w") as other,
    ):
        for name in plain.namelist():
            other.writestr(name, plain.read(name).replace(b">1001<", b">1001.0<"))
    assert prompts(tmp_path / "in.xlsx") == ["Fine 1001"]
