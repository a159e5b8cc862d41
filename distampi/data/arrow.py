"""Batches as Arrow record batches, without copies, and as Arrow IPC files."""

import pyarrow as pa

from distampi.core.batch import Batch
from distampi.core.spaces import Array


def _column(array: Array) -> pa.Array:
    flat = pa.array(array.ravel())
    return flat if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, array.shape[1])


def to_numpy(column: pa.Array) -> Array:
    """A column of numbers as (n,), and one of fixed-size lists as (n, k)."""
    if pa.types.is_fixed_size_list(column.type):
        return column.flatten().to_numpy().reshape(len(column), column.type.list_size)
    return column.to_numpy()


def to_arrow(batch: Batch) -> pa.RecordBatch:
    """One column per field that is present: numbers, or fixed-size lists of them."""
    present = {name: array for name, array in batch._asdict().items() if len(array) == batch.n}
    return pa.record_batch([_column(array) for array in present.values()], list(present))


def from_arrow(record: pa.RecordBatch) -> Batch:
    return Batch(**dict(zip(record.schema.names, map(to_numpy, record.columns), strict=True)))


def encode(data: pa.RecordBatch | pa.Table) -> pa.Buffer:
    """The bytes of an Arrow IPC file."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, data.schema) as writer:
        writer.write(data)
    return sink.getvalue()
