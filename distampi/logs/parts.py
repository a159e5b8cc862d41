"""The parts of a log: its files, or one table in memory. Each yields Arrow record batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from distampi.data.folder import Folder
from distampi.errors import DistampiError, LogError, StorageError
from distampi.logs.cells import Notation

#: The rows that are decoded at a time.
CHUNK = 2**16
#: The rows of a shard, at most, and of a run of small row groups that are read together.
SHARD, _RUN = 2**20, 2**14


class Part(ABC):
    names: list[str]
    notation = Notation()
    #: Whether reading it is so slow that a process should do it only once.
    slow = False
    #: Stretches of rows that can be read without those before them.
    spans: Sequence[Any] = (None,)

    @abstractmethod
    def batches(self, span: Any, columns: list[str]) -> Iterator[pa.RecordBatch]: ...

    def where(self, row: int) -> str:
        return f"{self}, row {row} (counting from 0)"


class Memory(Part):
    def __init__(self, table: pa.Table, name: str) -> None:
        self.table, self.name, self.names = table, name, table.schema.names

    def __str__(self) -> str:
        return self.name

    def batches(self, span: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
        yield from self.table.select(columns).to_batches(CHUNK)


class File(Part):
    """It holds no open handle, so that it can be pickled, and read from several threads."""

    format: str

    def __init__(self, place: Folder, size: int) -> None:
        self.place, self.size = place, size
        self.metadata: dict[bytes, bytes] = {}
        #: Columns that a partitioned dataset writes in its folders' names, as in action=2/.
        self.constants: dict[str, str] = {}

    def __str__(self) -> str:
        return str(self.place)

    def partitioned(self, relative: str) -> None:
        pairs = [folder.split("=", 1) for folder in relative.split("/")[:-1] if "=" in folder]
        self.constants = {
            name: unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")
            for name, value in pairs
            if name not in self.names
        }
        self.names = [*self.names, *self.constants]

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except DistampiError:
            raise
        except (FileNotFoundError, PermissionError) as error:
            raise StorageError(
                f"Cannot read {self}: {error}. The log must stay in place, where every worker "
                "can reach it."
            ) from error
        except (pa.ArrowException, OSError) as error:
            raise LogError(
                f"Cannot read {self} as {self.format}: {error}. Check that it is whole."
            ) from error

    def stamp(self) -> tuple[int, int]:
        """Its size and time now."""
        with self.explained():
            info = self.place.system.get_file_info(self.place.path)
            if info.type != fs.FileType.File:
                raise FileNotFoundError("there is no such file")
        return info.size, info.mtime_ns

    @abstractmethod
    def _batches(self, span: Any, columns: list[str]) -> Iterator[pa.RecordBatch]: ...

    def batches(self, span: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
        with self.explained():
            for whole in self._batches(span, [c for c in columns if c not in self.constants]):
                for start in range(0, whole.num_rows, CHUNK):
                    batch = whole.slice(start, CHUNK)
                    for name, value in self.constants.items():
                        batch = batch.append_column(name, pa.repeat(value, batch.num_rows))
                    yield batch


class Parquet(File):
    format = "Parquet"

    def __init__(self, place: Folder, size: int) -> None:
        super().__init__(place, size)
        spans: list[range] = []
        with self.explained(), self._open() as file:
            self.names, footer, held = file.schema_arrow.names, file.metadata, _RUN
            for group in range(footer.num_row_groups):
                rows = footer.row_group(group).num_rows
                if held + rows > _RUN or not spans:
                    spans.append(range(group, group))
                    held = 0
                spans[-1], held = range(spans[-1].start, group + 1), held + rows
        self.spans = spans

    @contextmanager
    def _open(self) -> Iterator[Any]:
        from pyarrow import parquet

        with self.place.system.open_input_file(self.place.path) as file:
            # Without a buffer's size, or with pre_buffer, a row group is loaded whole.
            size = 2**18 if self.place.is_local else 2**23
            yield parquet.ParquetFile(file, buffer_size=size, pre_buffer=False)

    def _batches(self, span: range, columns: list[str]) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            yield from file.iter_batches(CHUNK, list(span), columns, use_threads=False)


class Ipc(File):
    """Arrow's file format, which is also Feather."""

    format = "Arrow"

    def __init__(self, place: Folder, size: int) -> None:
        super().__init__(place, size)
        with self.explained(), place.system.open_input_file(place.path) as file:
            reader = pa.ipc.open_file(file)
            self.names, self.metadata = reader.schema.names, reader.schema.metadata or {}
            count = reader.num_record_batches
        step = max(1, count * 2**19 // size)
        self.spans = [range(start, min(start + step, count)) for start in range(0, count, step)]

    def _batches(self, span: range, columns: list[str]) -> Iterator[pa.RecordBatch]:
        fields = sorted(self.names.index(name) for name in columns)
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        with self.place.system.open_input_file(self.place.path) as file:
            found = list(map(pa.ipc.open_file(file, options=options).get_batch, span))
        yield pa.concat_batches(found) if len(found) > 1 else found[0]


class IpcStream(File):
    """Arrow's streaming format, which can be read only from its start."""

    format = "Arrow"

    def __init__(self, place: Folder, size: int) -> None:
        super().__init__(place, size)
        with self.explained(), place.system.open_input_file(place.path) as file:
            self.names = pa.ipc.open_stream(file).schema.names

    def _batches(self, span: None, columns: list[str]) -> Iterator[pa.RecordBatch]:
        with self.place.system.open_input_file(self.place.path) as file:
            yield from (batch.select(columns) for batch in pa.ipc.open_stream(file))
