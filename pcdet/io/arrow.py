"""Feather and Parquet tables, through pyarrow, which is the extra `arrow`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from pcdet.errors import DataError, import_extra
from pcdet.io.atomic import atomic_write
from pcdet.structures.geometry import Array

_PURPOSE = "a Feather or Parquet table"


def require_pyarrow() -> ModuleType:
    """Import it, or say which extra installs it."""
    return import_extra("pyarrow", "arrow", _PURPOSE)


def read_feather(path: Path, columns: Sequence[str]) -> dict[str, Array]:
    """Read some columns, each in its own type. Text becomes numpy's strings.

    Raises:
        DataError: If the file is missing or damaged, lacks a column, or has an empty cell in one.
    """
    ipc = import_extra("pyarrow.ipc", "arrow", _PURPOSE)
    with _reading(path), path.open("rb") as file:
        table = ipc.open_file(file.read()).read_all()
        _check_columns(table.column_names, columns, path)
        table.validate(full=True)
        return {name: _as_array(table[name], name) for name in columns}


def write_feather(path: Path, columns: Mapping[str, Array]) -> None:
    """Write a table atomically."""
    pyarrow = require_pyarrow()
    table = pyarrow.table(dict(columns))
    with atomic_write(path) as file, pyarrow.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)


def parquet_batches(path: Path, columns: Sequence[str], rows: int) -> Iterator[Any]:
    """Yield a table's rows as pyarrow's batches, so that it need not fit in memory.

    Raises:
        DataError: If the file is missing or damaged, or lacks a column.
    """
    parquet = import_extra("pyarrow.parquet", "arrow", _PURPOSE)
    with _reading(path), parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        _check_columns(file.schema_arrow.names, columns, path)
        yield from file.iter_batches(rows, columns=list(columns), use_threads=False)


def parquet_rows(path: Path, columns: Sequence[str]) -> list[tuple[Any, ...]]:
    """Read a small table as a tuple of Python's values for each row."""
    rows: list[tuple[Any, ...]] = []
    for batch in parquet_batches(path, columns, rows=1 << 16):
        rows += zip(*(batch[name].to_pylist() for name in columns), strict=True)
    return rows


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    pyarrow = require_pyarrow()
    try:
        yield
    except FileNotFoundError:
        raise DataError("the file is missing", path=path, fix="restore it, or download it again") from None
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise DataError(f"cannot read the table: {error!s:.200}", path=path, fix="download it again") from error


def _check_columns(present: Sequence[str], wanted: Sequence[str], path: Path) -> None:
    missing = [name for name in wanted if name not in present]
    if missing:
        raise DataError(f"the table lacks {', '.join(missing)}", path=path, fix="check that this is the file you meant")


def _as_array(column: Any, name: str) -> Array:
    if column.null_count:
        raise ValueError(f"{name} has empty cells")
    values = np.asarray(column.to_numpy())
    if values.dtype == object:
        return values.astype(str)
    return values
