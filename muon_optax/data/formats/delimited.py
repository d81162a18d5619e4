"""CSV and TSV. Every value stays a string, so ``NA`` and ``007`` are not reinterpreted."""

import csv
import itertools
import re
from collections.abc import Iterator

from muon_optax.data.formats import decoding
from muon_optax.data.formats.reader import OpenFile, Reader, Records, register

_DELIMITERS = ",;\t|"
_ADVICE = "Quote fields that hold the delimiter, or set format.delimiter or format.quoted."


@register
class CsvReader(Reader):
    kind, suffixes, unit = "csv", ("csv",), "line"
    usual_delimiter = ","

    def rows(self, after: int, last: int | None, columns: list[str] | None) -> Records:
        file = self.file
        records = _records(file, self.usual_delimiter)
        header_line, names = next(records, (0, []))
        names = [name.strip() for name in names]
        named = [name for name in names if name]
        if len(set(named)) < len(named):
            twice = next(name for name in named if named.count(name) > 1)
            raise file.error(header_line, f"the header has two columns {twice!r}. Rename one.")
        for number, fields in records:
            if len(fields) != len(names) and any(fields):
                raise file.error(
                    number,
                    f"{len(fields)} fields, where the header on line {header_line} has "
                    f"{len(names)}. The header must come first. {_ADVICE}",
                )
            if number > after:
                # Spreadsheets add columns with neither name nor content.
                cells = enumerate(zip(names, fields, strict=False))
                yield number, {name or f"Unnamed: {i}": v for i, (name, v) in cells if name or v}


@register
class TsvReader(CsvReader):
    kind, suffixes, usual_delimiter = "tsv", ("tsv",), "\t"


def _records(file: OpenFile, usual: str) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows, each with the line on which it starts."""
    lines = decoding.lines(file)
    skipped, delimiter = 0, file.format.delimiter
    for header in lines:
        if hint := re.fullmatch(r'"?sep=(.)"?', header, re.IGNORECASE):  # Excel's convention.
            delimiter = delimiter or hint[1]
        elif header.strip(_DELIMITERS + ' "'):
            break
        skipped += 1
    else:
        return
    number, length = skipped + 1, 0

    def feed() -> Iterator[str]:
        nonlocal length
        for line in itertools.chain([header], lines):
            if (length := length + len(line) + 1) > decoding.MAX_DOCUMENT:
                raise decoding.too_large(file, number)
            yield line + "\n"

    # This limit is process-wide and has no scoped form, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), decoding.MAX_DOCUMENT))
    delimiter = delimiter or _sniff(header, usual, file, number)
    reader = csv.reader(
        feed(),
        delimiter=delimiter,
        # A header like "id, text" shows that the space is part of the delimiter.
        skipinitialspace=0 < header.count(delimiter) == header.count(delimiter + " "),
        quoting=csv.QUOTE_MINIMAL if file.format.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    try:
        for fields in reader:
            if len(fields) > 1 or (fields and not fields[0].isspace()):
                yield number, fields
            number, length = skipped + reader.line_num + 1, 0
    except csv.Error as error:
        raise file.error(number, f"{error}. {_ADVICE}") from error


def _sniff(header: str, usual: str, file: OpenFile, number: int) -> str:
    bare = re.sub(r'"[^"]*"', "", header)
    found = [mark for mark in _DELIMITERS if mark in bare]
    if len(found) > 1 and not (usual == "\t" and usual in found):
        choices = " or ".join(map(repr, found))
        raise file.error(number, f"the header could be split at {choices}. Set format.delimiter.")
    return found[0] if len(found) == 1 else usual
