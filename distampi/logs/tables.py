"""Data in memory as an Arrow table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from distampi.errors import LogError


def _array(name: str, values: Any) -> pa.Array:
    try:
        if hasattr(values, "__arrow_c_stream__"):
            return pa.chunked_array(values)
        if hasattr(values, "__array__") and not isinstance(values, pa.Array):
            values = np.asanyarray(values)
            if values.ndim > 1:
                width = int(np.prod(values.shape[1:]))
                return pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), width)
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise LogError(
            f"Cannot read the column {name!r}: {error}. Give an array with one entry per row, all "
            "of one type."
        ) from None


def to_table(source: Any) -> pa.Table:
    if isinstance(source, Mapping):
        columns = {str(name): _array(name, values) for name, values in source.items()}
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise LogError(f"The columns differ in length: {lengths}. Give one entry per row.")
        return pa.table(columns)
    if not hasattr(source, "__arrow_c_stream__"):
        raise LogError(
            f"Cannot read transitions from a {type(source).__name__}. Give a path or a URI, an "
            "Arrow table, a data frame, a dict of arrays, or a Minari dataset."
        )
    try:
        return pa.RecordBatchReader.from_stream(source).read_all()
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise LogError(
            f"Cannot read the {type(source).__name__} as a table: {error}. Give each column one "
            "name and one type, or leave it out."
        ) from None
