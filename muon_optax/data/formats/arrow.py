"""Arrow's stream and file formats, and the way from any Arrow batches to rows."""

import collections
import contextlib
import io
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from muon_optax._common.errors import DataError
from muon_optax.data.formats import compression, decoding
from muon_optax.data.formats.reader import BadRow, OpenFile, Reader, Records, Row, register

# The most rows, and about the most Arrow bytes, that are made into Python values at once.
# A token id takes ten times as much room afterwards.
SLICE_ROWS, SLICE_BYTES = 256, 2**20

# With no threads of its own, Arrow cannot call into Python while it shuts down.
READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


@register
class ArrowReader(Reader):
    """A batch can hold gigabytes, so a file on disk is mapped, and its pages dropped when used."""

    kind, suffixes = "arrow", ("arrow", "arrows", "feather", "ipc")

    def __init__(self, file: OpenFile, resources: contextlib.ExitStack) -> None:
        super().__init__(file, resources)
        self._unread: _Opened | None = self._open()
        self._names = self._unread.names

    def schema(self) -> list[str]:
        return self._names

    def rows(self, after: int, last: int | None, columns: list[str] | None) -> Records:
        (_, batches, release), self._unread = self._unread or self._open(), None
        if columns is not None and len(set(self._names)) == len(self._names):
            batches = (batch.select(columns) for batch in batches)
        return batch_rows(self.file, batches, 0, after, 2**63, release)

    def _open(self) -> "_Opened":
        file = self.file
        source: Any = file.stream
        if compression.is_packed(file):  # A stream is read straight from the decompressor.
            source = compression.content(file)
            if in_file_format := source.peek(6).startswith(b"ARROW1"):
                source = compression.seekable_content(file, self.resources)
        else:
            source.seek(0)
            in_file_format = source.read(6) == b"ARROW1"
            source.seek(0)
        source, release = _mapped(file, source)
        if in_file_format:
            reader = pa.ipc.open_file(source, options=READ_OPTIONS)
            batches: Iterator[Any] = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(source, options=READ_OPTIONS)
            batches = _to_the_marker(reader, source)
        return _Opened(reader.schema.names, batches, release)


class _Opened(NamedTuple):
    names: list[str]
    batches: Iterator[pa.RecordBatch]
    release: Callable[[], None]


def _mapped(file: OpenFile, stream: BinaryIO) -> tuple[Any, Callable[[], None]]:
    """The stream as Arrow reads it best, and what to call between slices."""
    try:
        mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # It is remote, compressed or empty.
        spilling = _Spilling(file, stream)
        return spilling, lambda: _drop_pages(spilling.mapping)

    def release() -> None:
        # Touching a page past the end of the file would kill the process.
        if os.fstat(stream.fileno()).st_size < len(mapping):
            raise EOFError("it was cut short while it was in use.")
        _drop_pages(mapping)

    return pa.BufferReader(pa.py_buffer(mapping)), release


def _drop_pages(mapping: mmap.mmap | None) -> None:
    if mapping is not None and hasattr(mapping, "madvise"):
        mapping.madvise(mmap.MADV_DONTNEED)


class _Spilling(io.RawIOBase):
    """A stream whose large reads, which are whole batches, go to disk and are mapped from there."""

    def __init__(self, file: OpenFile, stream: BinaryIO) -> None:
        self._file, self._stream = file, stream
        self.mapping: mmap.mmap | None = None

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    def read(self, size: int = -1) -> Any:
        if size <= 2 * compression.FETCH_BYTES:
            return self._stream.read(size)
        with compression.temporary_copy(self._file, self._blocks(size)) as copy:
            if not os.fstat(copy.fileno()).st_size:
                return b""
            self.mapping = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
        return self.mapping

    def _blocks(self, size: int) -> Iterator[bytes]:
        while size and (block := self._stream.read(min(size, compression.FETCH_BYTES))):
            size -= len(block)
            yield block


def _to_the_marker(reader: Any, source: Any) -> Iterator[pa.RecordBatch]:
    """Arrow takes the end of the bytes for the end of the stream, and ignores any after it."""
    end = source.tell()
    for batch in reader:
        end = source.tell()
        yield batch
    if source.tell() - end not in (4, 8):  # The marker was shorter before Arrow 0.15.
        raise EOFError("it has no end-of-stream marker, so it was cut short or never closed.")
    if source.read(1):
        raise EOFError("more follows the end of its stream. Keep one stream in a file.")


def batch_rows(
    file: OpenFile,
    batches: Iterable[pa.RecordBatch],
    start: int,
    after: int,
    last: int,
    release: Callable[[], None] = lambda: None,
) -> Records:
    """Rows ``after + 1`` to ``last`` of a file, from batches that follow its row ``start``.

    ``release`` is called on either side of each run of rows given, where the caller may pause.
    """
    for batch in batches:
        batch.validate()
        if len(set(names := batch.schema.names)) < len(names):
            raise DataError(f"{file.name} has two columns of one name, among {names}. Rename one.")
        done, end = max(after, start), min(start + len(batch), last)
        offset, start = start, start + len(batch)
        while done < end:
            parts, large = _slices(batch.slice(done - offset, min(SLICE_ROWS, end - done)))
            if done + SLICE_ROWS >= end:
                del batch  # So that its last rows are not held twice while they are used.
            while parts:
                rows = _converted(file, parts.popleft(), done + 1)
                release()
                if large and _size(rows[0]) > decoding.MAX_DOCUMENT:
                    rows = [decoding.too_large(file, done + 1, "row")]
                rows.reverse()
                while rows:
                    yield (done := done + 1), rows.pop()
                release()
        if start >= last:
            return


def _slices(part: pa.RecordBatch) -> tuple[collections.deque[pa.RecordBatch], bool]:
    """What to convert at once, and whether these are single rows that may be over the limit."""
    size = max(most_bytes(part), 1)
    large = size > decoding.MAX_DOCUMENT
    step = 1 if large else max(len(part) * SLICE_BYTES // size, 1)
    return collections.deque(part.slice(at, step) for at in range(0, len(part), step)), large


def most_bytes(part: pa.RecordBatch) -> int:
    """The size of a slice, or more: a dictionary counts whole."""
    return sum(map(_array_bytes, part.columns))


def _array_bytes(array: pa.Array) -> int:
    """``nbytes`` of a slice of views, as Polars writes text, is that of the whole column."""
    kind, types = array.type, pa.types
    if types.is_string_view(kind) or types.is_binary_view(kind):
        views = np.frombuffer(array.buffers()[1] or b"", np.int32)  # Each starts with its length.
        return int(views[4 * array.offset :: 4][: len(array)].sum(dtype=np.int64))
    if "_view" in str(kind):
        if types.is_struct(kind):
            return sum(map(_array_bytes, array.flatten()))
        if types.is_list(kind) or types.is_large_list(kind):
            return _array_bytes(array.flatten())
        return array.get_total_buffer_size()
    return array.nbytes


def _converted(file: OpenFile, part: pa.RecordBatch, first: int) -> list[Row | BadRow]:
    try:
        return part.to_pylist()
    except (ValueError, OverflowError) as error:  # Bad UTF-8, or a date that Python cannot hold.
        if len(part) == 1:
            return [BadRow(file.error(first, f"a value cannot be read: {error}.", "row"))]
        return [_converted(file, part.slice(i, 1), first + i)[0] for i in range(len(part))]


def _size(value: Any) -> int:
    """A value's characters or bytes, with four for each number."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple) and value:
        return 4 * len(value) if isinstance(value[0], int | float) else sum(map(_size, value))
    return 4
