"""Lossless storage of arrays, matrices and DataFrames in Parquet."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from perseo_cv.data.alignment import iter_row_blocks
from perseo_cv.design.expressions import format_level

_METADATA_KEY = b"perseo_cv"


def write_table(path: Path, columns: dict[str, Any] | pa.Table) -> None:
    pq.write_table(pa.table(columns), path, compression="zstd")


def read_table(path: Path) -> pa.Table:
    with pq.ParquetFile(path) as file:
        return file.read(use_threads=False)


def extract_array(table: pa.Table, name: str) -> np.ndarray:
    """Return the column `name` as a writable array. A list column is flattened."""
    column = table[name].combine_chunks()
    return (column.flatten() if pa.types.is_large_list(column.type) else column).to_numpy(False, writable=True)


def build_list_column(arrays: Iterable[np.ndarray | None], dtype: type) -> pa.Array:
    """Return a list column with one flattened array per row, and null where `arrays` has None."""
    flattened: list[np.ndarray | None] = [
        None if array is None else np.asarray(array, dtype).ravel() for array in arrays
    ]
    return pa.array(flattened, pa.large_list(pa.from_numpy_dtype(dtype)))


def split_into_lists(values: np.ndarray, lengths: np.ndarray) -> pa.Array:
    """Return a list column whose rows are consecutive slices of the flattened `values`, with these `lengths`."""
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), values.ravel())


def iter_rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    """Yield each row as a dict by column name, with lists as NumPy arrays."""
    for row in range(len(table)):
        yield {name: _convert_scalar(table[name][row]) for name in table.column_names}


def _convert_scalar(scalar: pa.Scalar) -> Any:
    return np.array(scalar.values) if scalar.is_valid and pa.types.is_large_list(scalar.type) else scalar.as_py()


def write_matrix(path: Path, values: Any) -> dict[str, Any]:
    """Write `values` (n_features, n_samples) in row-major blocks, and return its metadata for the manifest."""
    dtype = np.dtype(values.dtype.name if values.dtype.itemsize <= 8 else "float64")
    is_sparse = sparse.issparse(values)
    index_fields = [("feature", pa.int32()), ("sample", pa.int32())] if is_sparse else []
    schema = pa.schema([*index_fields, ("value", pa.from_numpy_dtype(dtype))])
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        for block in iter_row_blocks(values.shape[0], values.size / values.shape[0]):
            if is_sparse:
                entries = values[block].tocoo()
                columns = [entries.row + block.start, entries.col, entries.data.astype(dtype)]
            else:
                columns = [np.ascontiguousarray(values[block], dtype).ravel()]
            writer.write_table(pa.table(columns, schema=schema))
    return {"shape": list(values.shape), "sparse": is_sparse, "dtype": dtype.name}


def read_matrix(path: Path, metadata: dict[str, Any]) -> Any:
    """Read a dense or CSR matrix, given the `metadata` that `write_matrix` returned."""
    shape = tuple(metadata["shape"])
    with pq.ParquetFile(path) as file:
        n_entries, end = file.metadata.num_rows, 0
        values = np.empty(n_entries, file.schema_arrow.field("value").type.to_pandas_dtype())
        if metadata["sparse"]:
            sample_indices, entry_counts = np.empty(n_entries, np.int32), np.zeros(shape[0] + 1, np.int64)
        for row_group in range(file.num_row_groups):
            block = file.read_row_group(row_group, use_threads=False)
            start, end = end, end + len(block)
            values[start:end] = block["value"].to_numpy()
            if metadata["sparse"]:
                sample_indices[start:end] = block["sample"].to_numpy()
                np.add.at(entry_counts[1:], block["feature"].to_numpy(), 1)
    if not metadata["sparse"]:
        return values.reshape(shape)
    indptr = entry_counts.cumsum(dtype=np.int32 if n_entries < 2**31 else np.int64)
    matrix = sparse.csr_array((values, sample_indices, indptr), shape)
    matrix.check_format()
    return matrix


def write_frame(path: Path, frame: pd.DataFrame) -> None:
    """Write `frame` without its index. Column names, dtypes and categories are stored in the file's metadata.

    Parquet alone loses duplicate names, and unused or non-string categories, and rejects columns of mixed types.
    """
    encoded = [_encode_column(column) for _, column in frame.items()]
    specs = [{"name": _as_json_scalar(name)} | spec for name, (_, spec) in zip(frame.columns, encoded, strict=True)]
    names = [str(name) for name in frame.columns]
    names = names if len(set(names)) == len(names) else [f"{i}:{name}" for i, name in enumerate(names)]
    table = pa.table([array for array, _ in encoded], names, metadata={_METADATA_KEY: json.dumps(specs)})
    pq.write_table(table, path, compression="zstd")


def read_frame(path: Path, index: pd.Index) -> pd.DataFrame:
    table = read_table(path)
    specs = json.loads(table.schema.metadata[_METADATA_KEY])
    columns = [_decode_column(array, spec).set_axis(index) for array, spec in zip(table.columns, specs, strict=True)]
    frame = pd.DataFrame(dict(enumerate(columns)), index=index)
    return frame.set_axis(pd.Index([spec["name"] for spec in specs]), axis=1)


def _as_json_scalar(value: Any) -> Any:
    """Return a column name or category as a JSON scalar. Other types become the string that a design uses for them."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return value if isinstance(value, str | int | float) else format_level(value)


def _encode_column(column: pd.Series) -> tuple[pa.Array, dict[str, Any]]:
    """Return `column` as an Arrow array, and the spec from which `_decode_column` restores its dtype."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories, codes = [_as_json_scalar(value) for value in column.cat.categories], column.cat.codes.to_numpy()
        spec = {"dtype": "category", "categories": categories, "ordered": bool(column.cat.ordered)}
        return pa.array(codes, mask=codes < 0), spec
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    inferred = column.infer_objects()
    if inferred.dtype.kind in "biufmM":
        return pa.array(inferred, from_pandas=True), {"dtype": str(column.dtype)}
    strings = pa.array([format_level(value) for value in column.tolist()], pa.string(), mask=column.isna().to_numpy())
    return strings, {"dtype": str(column.dtype) if isinstance(column.dtype, pd.StringDtype) else "object"}


def _decode_column(array: pa.ChunkedArray, spec: dict[str, Any]) -> pd.Series:
    if spec["dtype"] == "category":
        codes = array.fill_null(-1).to_numpy()
        return pd.Series(pd.Categorical.from_codes(codes, spec["categories"], spec["ordered"]))
    if not pa.types.is_string(array.type):
        return array.to_pandas(integer_object_nulls=True).astype(spec["dtype"]).copy()
    return pd.Series(np.where(array.is_null(), np.nan, array.to_numpy()), dtype=spec["dtype"])
