"""A process's batches: Arrow record batches in memory up to a budget, and IPC files beyond it."""

import shutil
import tempfile
import threading
from pathlib import Path

import pyarrow as pa

from distampi.core.batch import Batch, Tally
from distampi.data.arrow import encode, from_arrow, to_arrow
from distampi.data.folder import Folder
from distampi.rkhs.gpu_cache import GpuCache


class BlockCache:
    """Holds the blocks of one draw. Threads may share it."""

    def __init__(self, budget: int, spill: str | None, on_gpu: GpuCache | None = None) -> None:
        """`on_gpu` holds a GPU's copies of the blocks, for as long as they are stored."""
        self.on_gpu = on_gpu
        self._budget, self._used = budget, 0
        self._root = Path(spill or tempfile.gettempdir()).expanduser()
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._blocks: dict[int, tuple[pa.RecordBatch | str, Tally]] = {}
        self._stamps: dict[int, int] = {}
        #: Those in memory as arrays, which share the record's buffers. Making them takes 50 µs.
        self._views: dict[int, Batch] = {}
        self._lock = threading.Lock()

    def stamp(self, block: int) -> int | None:
        """What it was put with, if it holds the block."""
        return self._stamps.get(block)

    def capacity(self) -> tuple[int, int]:
        """The bytes that it can hold in memory, and on disk."""
        self._root.mkdir(parents=True, exist_ok=True)
        return self._budget, shutil.disk_usage(self._root).free

    def put(self, block: int, batch: Batch, tally: Tally, stamp: int = 0) -> None:
        """Add a block, or replace it."""
        record = to_arrow(batch)
        size = record.get_total_buffer_size()
        if self.on_gpu:
            self.on_gpu.forget(block)
        with self._lock:
            self._stamps[block] = stamp
            self._views.pop(block, None)
            if block in self._blocks and not isinstance(old := self._blocks[block][0], str):
                self._used -= old.get_total_buffer_size()
            if self._used + size <= self._budget:
                self._used += size
                self._blocks[block] = record, tally
                return
            self._folder = self._folder or tempfile.TemporaryDirectory("", "distampi-", self._root)
        Folder.at(self._folder.name).write(f"{block}.arrow", encode(record))
        self._blocks[block] = f"{self._folder.name}/{block}.arrow", tally

    def get(self, block: int) -> tuple[Batch, Tally]:
        record, tally = self._blocks[block]
        if not (isinstance(record, str) or self.on_gpu):
            if block not in self._views:
                self._views[block] = from_arrow(record)
            return self._views[block], tally
        if isinstance(record, str):
            with pa.memory_map(record) as file:
                record = pa.ipc.open_file(file).get_batch(0)
        batch = from_arrow(record)
        if self.on_gpu:
            self.on_gpu.label(block, batch)
        return batch, tally

    def clear(self) -> None:
        self._blocks, self._stamps, self._views, self._used = {}, {}, {}, 0
        if self.on_gpu:
            self.on_gpu.clear()
        if self._folder:
            self._folder.cleanup()
            self._folder = None
