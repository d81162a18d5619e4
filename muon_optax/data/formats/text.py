"""Plain text: a row for each line, paragraph or file."""

import itertools
from collections.abc import Iterator

from muon_optax.data.formats import decoding, long_rows
from muon_optax.data.formats.decoding import FLAW, TOO_LARGE
from muon_optax.data.formats.reader import BadRow, OpenFile, Reader, Records, Row, register


@register
class TextReader(Reader):
    """Blank lines alone make no row."""

    kind, suffixes, unit = "text", ("txt", "text"), "line"

    def rows(self, after: int, last: int | None, columns: list[str] | None) -> Records:
        file = self.file

        def record(number: int, text: str) -> tuple[int, Row | BadRow] | None:
            if number <= after or not text or text.isspace():
                return None
            row = {"text": text}
            return number, decoding.flawed(file, number, text, row) if FLAW in text else row

        if file.format.sample_by == "paragraph":
            texts = _paragraphs(file)
        elif file.format.sample_by == "document":
            texts = _document(file)
        else:
            return filter(None, map(record, itertools.count(1), decoding.lines(file)))
        return filter(None, itertools.starmap(record, texts))


def _paragraphs(file: OpenFile) -> Iterator[tuple[int, str]]:
    numbered = enumerate(decoding.lines(file), 1)
    for blank, lines in itertools.groupby(numbered, lambda line: not line[1].strip()):
        if not blank:
            number, first = next(lines)
            yield number, _joined(itertools.chain([first], (f"\n{line}" for _, line in lines)))


def _document(file: OpenFile) -> Iterator[tuple[int, str]]:
    yield 1, _joined(decoding.text_blocks(file))


def _joined(parts: Iterator[str]) -> str:
    kept, length = [], 0
    for part in parts:
        if part.endswith(TOO_LARGE) or (length := length + len(part)) > decoding.MAX_DOCUMENT:
            return TOO_LARGE
        long_rows.gathered(length)
        kept.append(part)
    return "".join(kept)
