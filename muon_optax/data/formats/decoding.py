"""From a file's content to text with no BOM and ``\\n`` line ends, and its flaws."""

import codecs
import io
import json
from collections.abc import Iterator

from muon_optax._common.errors import DataError
from muon_optax.data.formats import compression, long_rows
from muon_optax.data.formats.reader import BadRow, OpenFile, Row

# The most characters (or bytes of a columnar row) in one document: over twenty long novels.
MAX_DOCUMENT = 2**26
# A reader that pauses after more characters than this lets go of its copies of them.
LONG_DOCUMENT = 2**20

# Text never holds NUL. So a NUL, with a surrogate after it, also marks what could not be read,
# and one quick search of a row finds every kind of flaw.
FLAW = "\0"
TOO_LARGE = FLAW + "\ud800"
_BYTE_MARKS = 0xDC00
_MARK_BYTES = "muon_optax.mark"

_ADVICE = (
    'Save the file as UTF-8, or set format.encoding (old Windows files are often "cp1252", and '
    'UTF-16 with no BOM is "utf-16-le" or "utf-16-be").'
)


def _mark(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return FLAW + chr(_BYTE_MARKS + error.object[error.start]), error.end


codecs.register_error(_MARK_BYTES, _mark)


def text_blocks(file: OpenFile) -> Iterator[str]:
    """The file's text, in pieces that end anywhere. A BOM outranks ``format.encoding``."""
    content = compression.content(file)
    encoding: str = json.detect_encoding(content.peek(4)[:4])
    if encoding not in ("utf-8-sig", "utf-16", "utf-32"):  # Only these three come from a BOM.
        encoding = file.format.encoding or "utf-8"
    text = io.TextIOWrapper(content, encoding, _MARK_BYTES)
    try:
        yield from iter(lambda: text.read(compression.BLOCK_BYTES), "")
    except UnicodeError as error:
        raise DataError(f"{file.name} is not {encoding}: {error}. {_ADVICE}") from error


def lines(file: OpenFile) -> Iterator[str]:
    """The file's lines without their ends. Only CR and LF end a line.

    A line over the limit comes as ``TOO_LARGE``, as soon as that is known.
    """
    partial: list[str] = []
    length = 0
    for text in text_blocks(file):
        first, *others = text.split("\n")
        if length <= MAX_DOCUMENT:
            long_rows.gathered(length)
            partial.append(first)
            if (length := length + len(first)) > MAX_DOCUMENT:
                partial.clear()
                yield TOO_LARGE
        if others:
            if partial:
                yield _drained(partial)
            partial, length = [others[-1]], len(others.pop())
            yield from others
    if length and partial:
        yield _drained(partial)


def _drained(parts: list[str]) -> str:
    """Joins the parts and lets go of them. Each of many readers may pause at a long document."""
    text = "".join(parts)
    parts.clear()
    return text


def too_large(file: OpenFile, number: int, unit: str = "line") -> BadRow:
    cause = f"a document is over the limit of {MAX_DOCUMENT:,} characters. Cut it into parts."
    return BadRow(file.error(number, cause, unit))


def flawed(file: OpenFile, number: int, text: str, row: Row | None = None) -> BadRow:
    """The flaw in ``text``, which starts on line ``number`` and would have made ``row``."""
    if TOO_LARGE in text:
        return too_large(file, number)
    before, *parts = text.split(FLAW)
    number += before.count("\n")
    for part in parts:
        if part and 0 <= (byte := ord(part[0]) - _BYTE_MARKS) < 256:
            cause = f"byte 0x{byte:02x} is not valid {file.format.encoding or 'Unicode text'}."
            return BadRow(file.error(number, f"{cause} {_ADVICE}"))
    cause = f"it holds a NUL byte, so it is damaged, binary or in another encoding. {_ADVICE}"
    # A NUL at an end is what UTF-16 leaves, and version 1 did not read that as UTF-8.
    return BadRow(file.error(number, cause), row if before and parts[-1] else None)
