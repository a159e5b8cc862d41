"""Columns that are built from buffers, against those of pyarrow's own conversions."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from distampi import history
from distampi.data.arrow import flat_column, to_numpy


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8"])
@pytest.mark.parametrize("rows", [slice(None), slice(1, None, 2), slice(0)])
def test_a_column_is_the_one_that_pyarrow_makes(dtype, rows):
    array = np.arange(12).astype(dtype).reshape(3, 4).T[rows]
    column = flat_column(array)
    assert column.equals(pa.array(array.ravel()))
    np.testing.assert_array_equal(to_numpy(column[1:]), array.ravel()[1:], strict=True)
    assert not (array.size and to_numpy(column).flags.writeable)


def test_the_history_is_the_one_that_pyarrow_makes():
    rows = [
        {"iteration": 1, "steps": np.inf, "basis": "nyström", "noise": None, "ridge": 1},
        {"iteration": np.int64(2**40), "precision": "", "change": 0.1, "other": 3},
    ]
    table = history.SCHEMA.empty_table()
    for row in rows:
        table = history.extended(table, row)
    assert table.equals(pa.Table.from_pylist(rows, history.SCHEMA))


def test_keeping_a_batch_does_not_import_pandas():
    script = """
import sys, numpy as np
from distampi.batch import Batch, Tally
from distampi.runtime.store import Store
store = Store(2**20, None)
store.put(0, Batch(np.ones((3, 2)), np.arange(3)), Tally())
store.get(0)
sys.exit("pandas" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
