"""From a file's bytes to clean text: decompressed, decoded, with no BOM and ``\\n`` line ends."""

import codecs
import contextlib
import io
import itertools
import re
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import pyarrow as pa
from isal import igzip, isal_zlib

from muon_optax._common.errors import DataError
from muon_optax.data.formats.reader import OpenFile, is_compressed

# The most characters (or bytes of a columnar row) in one document: over twenty long novels.
MAX_DOCUMENT = 2**26
# Bytes in one request to a store, and in one piece of decoded text.
FETCH_BYTES = 2**22
_BLOCK_BYTES = 2**18

# What the decompressors and parsers raise about a damaged file.
DAMAGE: tuple[Any, ...] = (OSError, EOFError, UnicodeError, isal_zlib.error, pa.ArrowException)

_CODECS = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bz2": re.compile(rb"BZh[1-9]1AY&SY"),
}
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def too_large(file: OpenFile, number: int, unit: str = "line") -> DataError:
    cause = f"a document is over the limit of {MAX_DOCUMENT:,} characters. Cut it into parts."
    return file.error(number, cause, unit)


class _Prefixed(io.RawIOBase):
    """A stream whose first bytes were already taken, read in large requests."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._block, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._block.readinto(buffer):
            return count
        self._block = io.BytesIO(self._rest.read(FETCH_BYTES))
        return self._block.readinto(buffer)


def byte_blocks(file: OpenFile) -> Iterator[bytes]:
    """The file's content, decompressed if its first bytes say so, whatever its name is."""
    file.stream.seek(0)
    head = file.stream.read(FETCH_BYTES)
    if head.startswith(b"version https://git-lfs."):
        raise DataError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if not head and is_compressed(file.name):
        raise DataError(f"{file.name} is damaged: a compressed file is never empty.")
    stream: Any = _Prefixed(head, file.stream)
    codec = next((codec for codec, magic in _CODECS.items() if magic.match(head)), None)
    del head
    if codec == "gzip":  # ISA-L inflates over twice as fast as zlib.
        stream = igzip.GzipFile(fileobj=stream)
    elif codec:
        stream = pa.CompressedInputStream(pa.PythonFile(stream, mode="r"), codec)
    while block := stream.read(_BLOCK_BYTES):
        yield block


def seekable_content(file: OpenFile, resources: contextlib.ExitStack) -> BinaryIO:
    """The file, or a decompressed temporary copy of it, for formats that need to seek."""
    file.stream.seek(0)
    # `.parquet.gz` is also what some call a plain file with compressed pages.
    if not is_compressed(file.name) or file.stream.read(4) == b"PAR1":
        return file.stream
    copy = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    copy.writelines(byte_blocks(file))
    copy.seek(0)
    return cast(BinaryIO, copy)


def text_blocks(file: OpenFile) -> Iterator[str]:
    """The file's text, in pieces that end anywhere."""
    blocks = byte_blocks(file)
    head = next(blocks, b"")
    encoding = _encoding(head, file.format.encoding)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
    line = 1
    for block in itertools.chain([head], blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, errors="replace")
            raise file.error(
                line + before.count("\n"),
                f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding}. Save the "
                'file as UTF-8, or set format.encoding (old Windows files are often "cp1252").',
            ) from error
        line += text.count("\n")
        yield text


def lines(file: OpenFile) -> Iterator[str]:
    """The file's lines without their ends. Only CR and LF end a line."""
    done, partial, length = 0, [], 0
    for text in text_blocks(file):
        first, *others = text.split("\n")
        partial.append(first)
        length += len(first)
        if length > MAX_DOCUMENT:
            raise too_large(file, done + 1)
        if others:
            last = others.pop()
            yield "".join(partial)
            yield from others
            done, partial, length = done + 1 + len(others), [last], len(last)
    if length:
        yield "".join(partial)


def _encoding(head: bytes, asked: str | None) -> str:
    if marked := next((name for bom, name in _BOMS.items() if head.startswith(bom)), None):
        return marked
    if asked:
        return asked
    # UTF-16 with no BOM: the high byte of each ASCII character is zero.
    sample = head[:1024]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > max(len(sample) / 32, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
