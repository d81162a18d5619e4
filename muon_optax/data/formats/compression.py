"""A file's content from under its compression, which is known by its first bytes."""

import bz2
import contextlib
import functools
import io
import lzma
import re
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

import pyarrow as pa
from isal import igzip, isal_zlib

from muon_optax._common.errors import DataError
from muon_optax.data.formats.reader import OpenFile, is_compressed

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Bytes in one request to a store, and in one piece of content.
FETCH_BYTES = 2**22
BLOCK_BYTES = 2**18
# A temporary copy may take this many bytes, and this many times the file's size besides.
_COPY_BYTES, _COPY_RATIO = 2**28, 32

# What the decompressors and parsers raise about a damaged file.
DAMAGE: tuple[Any, ...] = (
    *(OSError, EOFError, UnicodeError, pa.ArrowException),
    *(isal_zlib.error, zlib.error, zstd.ZstdError, lzma.LZMAError, zipfile.BadZipFile),
)

# By default zstd refuses windows over 128 MiB, which `zstd --long=31` writes.
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}


class _Joined(io.RawIOBase):
    """Blocks of bytes, none of them empty, as a stream."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block, self._offset = blocks, io.BytesIO(), 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def readinto(self, buffer: Any) -> int:
        if not (count := self._block.readinto(buffer)):
            self._block = io.BytesIO(next(self._blocks, b""))
            count = self._block.readinto(buffer)
        self._offset += count
        return count


def content(file: OpenFile) -> io.BufferedReader:
    """The file's content from its start, decompressed if its first bytes say so."""
    return _buffered((_decompressor(file) or _stored)(file))


def is_packed(file: OpenFile) -> bool:
    """Whether the file's bytes are compressed, whatever its name is."""
    return _decompressor(file) is not None


def seekable_content(file: OpenFile, resources: contextlib.ExitStack) -> BinaryIO:
    """The file, or a decompressed temporary copy of it, for formats that need to seek."""
    # The name alone is not enough: some call a plain file with compressed pages `.parquet.gz`.
    decompress = _decompressor(file) if is_compressed(file.name) else None
    if decompress is None:
        file.stream.seek(0)
        return file.stream
    return resources.enter_context(temporary_copy(file, decompress(file)))


@contextlib.contextmanager
def temporary_copy(file: OpenFile, blocks: Iterator[bytes]) -> Iterator[BinaryIO]:
    """Blocks of the file's content, on disk. A small file cannot fill the disk."""
    limit = _COPY_BYTES + _COPY_RATIO * file.size
    with tempfile.TemporaryFile() as copy:
        for block in blocks:
            if copy.tell() + len(block) > limit:
                raise DataError(
                    f"{file.name} unpacks to more than {limit:,} bytes, the limit for a temporary "
                    "copy of a file of its size. Decompress it first."
                )
            write_temporary(copy, block, file.name)
        copy.seek(0)
        yield cast(BinaryIO, copy)


def write_temporary(copy: Any, block: bytes, name: str) -> None:
    """Adds to a temporary copy of a file. A full disk must not pass for damage or an outage."""
    try:
        copy.write(block)
        copy.flush()
    except OSError as error:
        raise DataError(
            f"Cannot write a temporary copy of {name} in {tempfile.gettempdir()}: "
            f"{error.strerror}. Make room there, or set TMPDIR."
        ) from error


def _decompressor(file: OpenFile) -> Callable[[OpenFile], Iterator[bytes]] | None:
    # Python's own zstd writes no frame for no data. An empty file of any other is a failed copy.
    if not file.size and is_compressed(file.name) and ".zst" not in file.name[-5:].lower():
        raise EOFError("it is empty, which such a file never is. Replace it, or exclude it.")
    file.stream.seek(0)
    head = file.stream.read(10)
    return next((unpack for magic, unpack in _CODECS.items() if re.match(magic, head)), None)


def _buffered(blocks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Joined(blocks))


def _blocks(stream: Any) -> Iterator[bytes]:
    return iter(lambda: stream.read(BLOCK_BYTES), b"")


def _stored(file: OpenFile) -> Iterator[bytes]:
    file.stream.seek(0)
    return iter(lambda: file.stream.read(FETCH_BYTES), b"")


def _gzip(file: OpenFile) -> Iterator[bytes]:
    """ISA-L inflates over twice as fast as zlib."""
    return _blocks(igzip.GzipFile(fileobj=_buffered(_stored(file))))


def _lz4(file: OpenFile) -> Iterator[bytes]:
    source = pa.PythonFile(_buffered(_stored(file)), mode="r")
    return _blocks(pa.CompressedInputStream(source, "lz4"))


def _streams(new: Callable[[], Any], file: OpenFile) -> Iterator[bytes]:
    """Streams one after another. `lzma.open` and `bz2.open` end in silence at a damaged one."""
    stored, decompressor = _blocks(_buffered(_stored(file))), new()
    for data in stored:
        while True:
            if decompressor.eof:
                if not (data := (data or decompressor.unused_data).lstrip(b"\0")):  # xz's padding.
                    break
                decompressor = new()
            if block := decompressor.decompress(data, BLOCK_BYTES):
                yield block
            data = b""
            if decompressor.needs_input and not decompressor.eof:
                break
    if not decompressor.eof:
        raise EOFError("it ends before its compressed stream does.")


def _zip(file: OpenFile) -> Iterator[bytes]:
    archive = zipfile.ZipFile(file.stream)
    names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX/" not in n]
    if len(names) != 1 or archive.getinfo(names[0]).flag_bits & 1:
        raise DataError(
            f"{file.name} is a zip archive that is not just one unencrypted file (it holds "
            f"{', '.join(names)[:200]}). Unpack it, or save a workbook as CSV."
        )
    try:
        return _blocks(archive.open(names[0]))
    except NotImplementedError as error:
        raise DataError(f"Cannot read {file.name}: {error}. Unpack it.") from error


def _unsupported(tool: str, file: OpenFile) -> Iterator[bytes]:
    """Taken for text, such a file would be so many bad rows, and among them some garbage."""
    raise DataError(
        f"{file.name} was packed by `{tool}`, whose format is not read. Unpack it, or use gzip, "
        "zstd, xz, bzip2 or plain lz4."
    )


_CODECS: dict[bytes, Callable[[OpenFile], Iterator[bytes]]] = {
    rb"\x1f\x8b\x08": _gzip,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": functools.partial(
        _streams, lambda: zstd.ZstdDecompressor(options=_LONG_WINDOW)
    ),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": functools.partial(_streams, bz2.BZ2Decompressor),
    rb"\xfd7zXZ\x00|\x5d\x00\x00": functools.partial(_streams, lzma.LZMADecompressor),
    rb"\x04\x22\x4d\x18": _lz4,
    rb"PK\x03\x04": _zip,
    rb"\x02\x21\x4c\x18": functools.partial(_unsupported, "lz4 -l"),
    rb"\x1f\x9d": functools.partial(_unsupported, "compress"),
    rb"7z\xbc\xaf": functools.partial(_unsupported, "7z"),
    rb"Rar!\x1a": functools.partial(_unsupported, "rar"),
    rb"LZIP\x01": functools.partial(_unsupported, "lzip"),
    rb"\x89LZO": functools.partial(_unsupported, "lzop"),
    rb"\xff\x06\x00\x00sNaPpY": functools.partial(_unsupported, "snzip"),
}
