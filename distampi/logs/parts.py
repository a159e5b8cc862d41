"""The parts of a log: its files, or columns in memory. Each yields Arrow record batches."""

import lzma
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import fs

from distampi.core.errors import DistampiError, LogError, StorageError
from distampi.data.folder import Folder
from distampi.logs.cells import Notation

#: The rows that are decoded at a time, and those of a run of small row groups read together.
CHUNK, _RUN = 2**16, 2**14
_DAMAGE = (pa.ArrowException, OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


class Part(ABC):
    name: str
    names: list[str]
    notation = Notation()
    #: Stretches of rows that can be read without those before them.
    spans: Sequence[Any] = (None,)
    #: Columns that its path gives, as action=2/ does in a partitioned dataset.
    constants: Mapping[str, Any] = {}
    metadata: Mapping[bytes, bytes] = {}

    def __str__(self) -> str:
        return self.name

    def where(self, row: int) -> str:
        return f"{self}, row {row} (counting from 0)"

    @abstractmethod
    def _batches(self, span: Any, columns: list[str]) -> Iterator[pa.RecordBatch]: ...

    def batches(self, span: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
        stored = [name for name in columns if name not in self.constants]
        with explained(self.name):
            for whole in self._batches(span, stored):
                for start in range(0, whole.num_rows, CHUNK):
                    batch = whole.slice(start, CHUNK)
                    for name in self.constants.keys() & columns:
                        batch = batch.append_column(
                            name, pa.repeat(self.constants[name], len(batch))
                        )
                    yield batch


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except DistampiError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise StorageError(
            f"Cannot read {name}: {error}. The log must stay in place, where every worker can "
            "reach it."
        ) from error
    except _DAMAGE as error:
        fault = str(error).rstrip(".")
        raise LogError(f"Cannot read {name}: {fault}. Check that it is whole.") from error


class Columns(Part):
    """A table, a frame or a dict. A column is converted only if it is used."""

    def __init__(self, source: Any, name: str) -> None:
        self.name = name
        if isinstance(source, Mapping):
            self._keys = list(source)
        elif hasattr(source, "reset_index") and hasattr(source, "columns"):  # pandas
            if source.index.dtype.kind == "M" and source.index.name is None:
                source = source.rename_axis("datetime")
            levels = [key for key in source.index.names if key and key not in source.columns]
            source = source.reset_index(levels) if levels else source
            self._keys = list(source.columns)
        else:
            try:
                source = pa.RecordBatchReader.from_stream(source).read_all()
            except (pa.ArrowException, TypeError, ValueError) as error:
                raise LogError(
                    f"Cannot read transitions from a {type(source).__name__}: {error} Give a path "
                    "or a URI, an Arrow table, a data frame, a dict of arrays, or a Minari dataset."
                ) from None
            self._keys, self.metadata = source.schema.names, source.schema.metadata or {}
        self._source, self.names = source, list(map(str, self._keys))

    def _array(self, name: str) -> pa.Array:
        try:
            values = self._source[self._keys[self.names.index(name)]]
            if hasattr(values, "__arrow_c_stream__"):
                with suppress(pa.ArrowException):
                    return pa.chunked_array(values)
            if hasattr(values, "__array__") and not isinstance(values, pa.Array):
                values = np.asanyarray(values)
                if values.ndim > 1:
                    width = int(np.prod(values.shape[1:]))
                    return pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), width)
            with suppress(pa.ArrowException, OverflowError):
                return pa.array(values, from_pandas=True)
            return pa.array([None if cell is None else str(cell) for cell in values])  # as in CSV
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise LogError(
                f"Cannot read the column {name!r} of {self}: {error}. Give one entry per row."
            ) from None

    def _batches(self, span: None, columns: list[str]) -> Iterator[pa.RecordBatch]:
        arrays = {name: self._array(name) for name in columns}
        if len(set((lengths := {k: len(v) for k, v in arrays.items()}).values())) > 1:
            raise LogError(f"The columns differ in length: {lengths}. Give one entry per row.")
        yield from pa.table(arrays).to_batches()


class File(Part):
    """It holds no open handle, so that it can be pickled, and read from several threads."""

    def __init__(self, place: Folder) -> None:
        self.place, self.name = place, str(place)
        self.opened = self.stamp()

    def stamp(self) -> tuple[int, int]:
        """Its size and time now."""
        with explained(self.name):
            info = self.place.system.get_file_info(self.place.path)
            if info.type != fs.FileType.File:
                raise FileNotFoundError("there is no such file")
        return info.size, info.mtime_ns

    def _open(self) -> Any:
        return self.place.system.open_input_file(self.place.path)


@contextmanager
def unpacked(place: Folder) -> Iterator[Any]:
    """A file's bytes, decompressed as the end of its name says."""
    with explained(str(place)), place.system.open_input_stream(place.path) as stream:
        yield lzma.open(stream) if place.path.endswith(".xz") else stream  # noqa: SIM115


def _runs(count: int, length: float) -> list[range]:
    """So many row groups or record batches, in runs of about this length."""
    step = max(1, int(length))
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


class Parquet(File):
    def __init__(self, place: Folder) -> None:
        super().__init__(place)
        with self._open() as file:
            reader = self._reader(file)
        self.names, count = reader.schema_arrow.names, reader.num_row_groups
        self.metadata = reader.schema_arrow.metadata or {}
        self.spans = _runs(count, count * _RUN / max(reader.metadata.num_rows, 1))

    def _reader(self, file: Any) -> Any:
        from pyarrow import parquet

        # Without a buffer's size, or with pre_buffer, a row group is loaded whole.
        size = 2**18 if self.place.is_local else 2**23
        return parquet.ParquetFile(file, buffer_size=size, pre_buffer=False)

    def _batches(self, span: range, columns: list[str]) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            yield from self._reader(file).iter_batches(CHUNK, span, columns, use_threads=False)


class Arrow(File):
    """Arrow's file format, which is also Feather; or its stream, which has only one span."""

    def __init__(self, place: Folder) -> None:
        super().__init__(place)
        with self._open() as file:
            if file.read_at(6, 0) == b"ARROW1":
                count = (reader := pa.ipc.open_file(file)).num_record_batches
                self.spans = _runs(count, count * 2**19 / file.size())
            else:
                file.seek(0)
                reader = pa.ipc.open_stream(file)
        self.names, self.metadata = reader.schema.names, reader.schema.metadata or {}

    def _batches(self, span: range | None, columns: list[str]) -> Iterator[pa.RecordBatch]:
        fields = sorted(self.names.index(name) for name in columns)
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        with self._open() as file:
            if span is None:
                yield from pa.ipc.open_stream(file, options=options)
            else:
                found = list(map(pa.ipc.open_file(file, options=options).get_batch, span))
                yield pa.concat_batches(found) if len(found) > 1 else found[0]
