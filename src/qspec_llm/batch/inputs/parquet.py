"""Reads the rows of a Parquet file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from qspec_llm.batch.inputs.records import Row
from qspec_llm.batch.values import is_blank
from qspec_llm.core import text_files
from qspec_llm.core.errors import InputError

BATCH_ROWS = 256
"""Few rows are decoded at once, since a small file may repeat one long text in every row."""
ENCRYPTED = b"PARE"


class ArrowColumns(tuple[str, ...]):
    """The names of a file's columns, with the types that a Parquet output gives them again."""

    types: dict[str, Any]

    @classmethod
    def of(cls, schema: Any) -> Self:
        columns = cls(schema.names)
        columns.types = dict(zip(schema.names, schema.types, strict=True))
        return columns


def read_parquet(path: Path, data: bytes) -> list[Row]:
    """A row's line is its number, from 1. Wholly empty rows are left out."""
    return [row for row in parquet_rows(path, data) if not all(map(is_blank, row.value.values()))]


def parquet_rows(path: Path, data: bytes) -> Iterator[Row]:
    if data.startswith(ENCRYPTED):
        raise InputError(f"{path} is encrypted; save it with no key")
    limit, size, line = text_files.MAX_FILE_BYTES, 0, 0
    too_large = f"{path} unpacks to more than the limit of {limit >> 20} MiB; split it"
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > limit:
            raise InputError(too_large)
        columns = ArrowColumns.of(file.schema_arrow)
        if len(columns.types) < len(columns):
            raise InputError(f"{path}: two columns have the same name")
        for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
            if (size := size + batch.nbytes) > limit:
                raise InputError(too_large)
            for record in pa.record_batch(list(map(_as_shown, batch.columns)), columns).to_pylist():
                yield Row(line := line + 1, record, columns)
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path} is cut short, damaged or no Parquet file ({error!s:.200}); "
            "save or copy it again"
        ) from None


def _as_shown(column: Any) -> Any:
    """A 32-bit 0.1 would otherwise reach a prompt as 0.10000000149011612."""
    return column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column
