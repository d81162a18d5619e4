"""Plain text: a row for each line, paragraph or file."""

import itertools

from muon_optax.data.formats import decoding
from muon_optax.data.formats.reader import OpenFile, Reader, Records, register


@register
class TextReader(Reader):
    """Blank lines alone make no row."""

    kind, suffixes, unit = "text", ("txt", "text"), "line"

    def rows(self, after: int, last: int | None, columns: list[str] | None) -> Records:
        file = self.file
        if file.format.sample_by in (None, "line"):
            for number, line in itertools.islice(enumerate(decoding.lines(file), 1), after, None):
                if line and not line.isspace():
                    yield number, {"text": line}
        else:
            read = _paragraphs if file.format.sample_by == "paragraph" else _document
            yield from (record for record in read(file) if record[0] > after)


def _paragraphs(file: OpenFile) -> Records:
    paragraph: list[str] = []
    length = 0
    for number, line in enumerate(itertools.chain(decoding.lines(file), [""]), 1):
        start = number - len(paragraph)
        if line.strip():
            paragraph.append(line)
            if (length := length + len(line) + 1) > decoding.MAX_DOCUMENT:
                raise decoding.too_large(file, start)
        elif paragraph:
            yield start, {"text": "\n".join(paragraph)}
            paragraph, length = [], 0


def _document(file: OpenFile) -> Records:
    blocks, length = [], 0
    for block in decoding.text_blocks(file):
        blocks.append(block)
        if (length := length + len(block)) > decoding.MAX_DOCUMENT:
            raise decoding.too_large(file, 1)
    if (text := "".join(blocks)).strip():
        yield 1, {"text": text}
