"""JSON Lines, and JSON files that hold a list of rows or one row after another."""

import collections
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from muon_optax._common.errors import DataError
from muon_optax.data.formats import decoding, long_rows
from muon_optax.data.formats.reader import BadRow, OpenFile, Reader, Records, Row, register

# Files that were joined with `cat` have a BOM in the middle.
_SPACE = " \t\n\ufeff"
_NOT_SPACE = re.compile(f"[^{_SPACE}]")
_OPEN_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?\Z', re.DOTALL)
# What cannot follow a value on its line, and shows it to be a scrap of a row or of a log.
_TRAILING = re.compile(r'[ \t]*+[^\n\ufeff"{[]')
_decode = json.JSONDecoder().raw_decode
_decode_loosely = json.JSONDecoder(strict=False).raw_decode


@register
class JsonLinesReader(Reader):
    kind, suffixes, unit = "jsonl", ("jsonl", "ndjson"), "line"

    def rows(self, after: int, last: int | None, columns: list[str] | None) -> Records:
        lines = itertools.islice(decoding.lines(self.file), after, None)
        return filter(None, map(self._record, itertools.count(after + 1), lines))

    def _record(self, number: int, line: str) -> tuple[int, Row | BadRow] | None:
        if not (line := line.strip(_SPACE)):
            return None
        try:
            value, end = _decode(line)
            if end < len(line):
                raise json.JSONDecodeError("Extra data", line, end)
        except (ValueError, RecursionError) as error:
            return number, _bad_line(self.file, number, line, error)
        return number, value if type(value) is dict else _as_row(value, self.file, number, "line")


@register
class JsonReader(Reader):
    """Never holds the whole file."""

    kind, suffixes = "json", ("json",)

    def rows(self, after: int, last: int | None, columns: list[str] | None) -> Records:
        values = itertools.islice(_Scanner(self.file).rows(), after, None)
        return map(self._record, itertools.count(after + 1), values)

    def _record(self, number: int, value: Any) -> tuple[int, Row | BadRow]:
        return number, _as_row(value, self.file, number, "row")


def _as_row(value: Any, file: OpenFile, number: int, unit: str) -> Row | BadRow:
    if isinstance(value, dict | BadRow):
        return value
    if value is None or isinstance(value, str):
        return {"text": value} if value else {}
    cause = f"a row must be a JSON object or string, not {json.dumps(value)[:40]}."
    return BadRow(file.error(number, cause, unit))


def _bad_line(file: OpenFile, number: int, line: str, error: Exception) -> BadRow:
    if decoding.FLAW in line:  # JSON allows a NUL nowhere.
        return decoding.flawed(file, number, line)
    cause = (
        f"{_invalid(error)} JSON Lines has one value a line; for a list, or values that span "
        'lines, set format.kind to "json".'
    )
    return BadRow(file.error(number, cause))


def _invalid(error: Exception) -> str:
    cause = error.msg if isinstance(error, json.JSONDecodeError) else str(error)
    return f"invalid JSON ({cause.removesuffix(' at').removesuffix(' starting')})."


class _Malformed(Exception):
    """The text is at fault, and not the store or the decompressor below it."""

    def __init__(self, error: DataError, line: int) -> None:
        self.error, self.line = error, line


class _Scanner:
    """Walks the outer structure of a JSON text, and leaves each row to the standard decoder."""

    def __init__(self, file: OpenFile) -> None:
        self._file, self._blocks = file, decoding.text_blocks(file)
        self._text, self._at, self._first_line = "", 0, 1

    def rows(self) -> Iterator[Any]:
        try:
            yield from self._rows()
        except _Malformed as malformed:  # Inside a list, nothing shows where the next row starts.
            raise malformed.error from None

    def _rows(self) -> Iterator[Any]:
        usual = ""  # How the last good row at the top level began.
        while start := self._peek():
            if self._file.format.field is not None:
                yield from self._field(self._file.format.field)
            elif start == "[" and not usual:
                yield from (self._item() for _ in self._members("[", "]"))
            else:
                values = self._top_level(start, usual)
                if values and start in '{"' and not isinstance(values[0], BadRow):
                    usual = start
                yield from (values.popleft() for _ in range(len(values)))

    def _top_level(self, start: str, usual: str) -> collections.deque[Any]:
        """A row, or a list of them among single ones, or else one bad row up to the next."""
        try:
            value = self._value()
        except _Malformed as malformed:
            error = malformed.error
            if malformed.line != (line := self._line(self._at)):
                error = DataError(f"{error} The row begins on line {line}.")
        else:
            if start == "{" or not _TRAILING.match(self._text, self._at):
                return collections.deque(value if start == "[" else [value])
            error = self._malformed(self._at, "invalid JSON (Extra data).").error
        opening = re.compile(r'\n\ufeff?["{[]' if '"' in (usual, start) else r"\n\ufeff?[{[]")
        while not (found := opening.search(self._text, self._at)):
            self._at = max(self._at, len(self._text) - 2)
            if not self._read_more():
                break
        self._at = found.start() if found else len(self._text)
        return collections.deque([BadRow(error)])

    def _item(self) -> Any:
        """A list's item. One whose only fault is a byte in a string still has a clear end."""
        try:
            return self._value()
        except _Malformed as malformed:
            try:
                self._value(_decode_loosely)
            except _Malformed:
                raise malformed from None
            return BadRow(malformed.error)

    def _field(self, field: str) -> Iterator[Any]:
        keys = []
        for _ in self._members("{", "}"):
            keys.append(self._value())
            self._expect(":")
            if keys[-1] == field:
                yield from (self._item() for _ in self._members("[", "]"))
            else:
                self._value()
        if field not in keys:
            cause = f"there is no field {field!r}. There is: {', '.join(map(str, keys))}."
            raise self._file.error(self._line(self._at), cause)

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each member of a list or object, for the caller to consume it."""
        self._expect(opening)
        if self._peek() == closing:
            self._expect(closing)
            return
        yield
        while self._expect("," + closing) == ",":
            yield

    def _value(self, decode: Callable[[str, int], tuple[Any, int]] = _decode) -> Any:
        self._peek()
        while True:
            try:
                value, end = decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                # Only an open string, or the last few characters, can be wrong for being cut short.
                at = getattr(error, "pos", self._at)
                maybe_cut = at > len(self._text) - 16 or _OPEN_STRING.match(self._text, at)
                if not (maybe_cut and self._read_more()):
                    raise self._malformed(at, _invalid(error)) from error
            else:
                # A number near the end may go on in the next block.
                if end < len(self._text) - 2 or not self._read_more():
                    start, self._at = self._at, end
                    if end - start > decoding.LONG_DOCUMENT:
                        self._let_go([])
                    return value

    def _expect(self, marks: str) -> str:
        found = self._peek()
        if not found or found not in marks:
            got = repr(found) if found else "the end of the file"
            cause = f"invalid JSON (expected {' or '.join(marks)} and found {got})."
            raise self._malformed(self._at, cause)
        self._at += 1
        return found

    def _peek(self) -> str:
        """Skips white space, and returns the next character or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _read_more(self) -> bool:
        """Adds a share of the unread text, so that a long value is parsed in linear time."""
        unread = len(self._text) - self._at
        if unread > decoding.MAX_DOCUMENT:
            line = self._line(self._at)
            raise _Malformed(decoding.too_large(self._file, line).error, line)
        long_rows.gathered(unread)
        wanted, blocks = min(unread // 4, decoding.MAX_DOCUMENT - unread), []
        for block in self._blocks:
            blocks.append(block)
            if (wanted := wanted - len(block)) < 0:
                break
        if not any(blocks):
            return False
        self._let_go(blocks)
        return True

    def _let_go(self, more: list[str]) -> None:
        """Keeps only the unread text, and adds ``more``."""
        self._first_line = self._line(self._at)
        self._text, self._at = "".join([self._text[self._at :], *more]), 0

    def _malformed(self, at: int, cause: str) -> _Malformed:
        line, there = self._line(at), self._text[at : at + 3]
        if decoding.FLAW in there:
            return _Malformed(decoding.flawed(self._file, line, there).error, line)
        return _Malformed(self._file.error(line, cause), line)

    def _line(self, at: int) -> int:
        return self._first_line + self._text.count("\n", 0, at)
