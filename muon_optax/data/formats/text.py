"""Plain text: a row for each line, paragraph or file."""

import itertools
from collections.abc import Iterator

from muon_optax.data.formats import decoding, long_rows
from muon_optax.data.formats.decoding import FLAW, TOO_LARGE
from muon_optax.data.formats.reader import OpenFile, Reader, Records, register


@register
class TextReader(Reader):
    """Blank lines alone make no row."""

    kind, suffixes, unit = "text", ("txt", "text"), "line"

    def rows(self, after: int, last: int | None, columns: list[str] | None) -> Records:
        file = self.file
        if file.format.sample_by == "paragraph":
            texts = _paragraphs(file)
        elif file.format.sample_by == "document":
            texts = _document(file)
        else:
            texts = enumerate(decoding.lines(file), 1)
        for number, text in texts:
            if number > after and text and not text.isspace():
                row = {"text": text}
                yield number, decoding.flawed(file, number, text, row) if FLAW in text else row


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
