"""Choosing columns by name, in any case."""

import dataclasses
import itertools
from collections.abc import Iterable, Sized

from muon_optax._common.errors import DataError
from muon_optax.data.formats.reader import BadRow, Records, Row

# JSON has no schema: a column counts as present if one of a file's first rows has it.
_SCHEMA_ROWS = 1000
# With a usable column found, a better one is sought in only so many characters or list items.
_SCHEMA_LENGTH = 2**20


@dataclasses.dataclass(frozen=True)
class Columns:
    """The columns to read: all of ``names``, or with ``any_one`` the first that a file has."""

    names: tuple[str, ...]
    any_one: bool = False

    def match(self, present: Iterable[str], file: str) -> dict[str, str]:
        """Maps each wanted name to the file's spelling of it."""
        present = list(dict.fromkeys(present))
        found = {}
        for name in self.names:
            alike = [name] if name in present else [p for p in present if _alike(p, name)]
            if len(alike) > 1:
                raise DataError(f"{file} has the columns {alike}. Name the one to read exactly.")
            if alike:
                found[name] = alike[0]
                if self.any_one:
                    return found
        if missing := [repr(name) for name in self.names if name not in found]:
            raise DataError(
                f"{file} has no column {' or '.join(missing)}. It has: "
                f"{', '.join(map(repr, present))[:300]}. Set the column to read. In CSV the "
                "header must come first; for JSON with its rows under one key, set format.field."
            )
        return found

    def sniff(
        self, records: Records, file: str, bad_rows: int
    ) -> tuple[dict[str, str], Records | None]:
        """``match`` for a file with no schema, and all of its records again if one short one did.

        No more are held, because a thousand rows of token ids can take gigabytes. It looks
        past at most ``bad_rows`` bad rows: the next one will end the reading anyway.
        """
        present: dict[str, None] = {}
        needed = self.names[:1] if self.any_one else self.names
        good, length, again = 0, 0, None
        for count, record in enumerate(records, 1):
            if isinstance(row := record[1], BadRow):
                if (bad_rows := bad_rows - (not row.harmless)) < 0:
                    raise row.over_budget()
                continue
            present |= dict.fromkeys(row)
            length += sum(len(value) for value in row.values() if isinstance(value, Sized))
            usable = length > _SCHEMA_LENGTH and self.any_one and _found(self.names, present)
            if usable or _found(needed, present) == len(needed):
                if count == 1 and length <= _SCHEMA_LENGTH:
                    again = itertools.chain([record], records)
                break
            if (good := good + 1) == _SCHEMA_ROWS:
                break
        return self.match(present, file) if present else {name: name for name in needed}, again


def select(records: Records, spelling: dict[str, str]) -> Records:
    """Keeps the wanted columns, under their wanted names. One that a row lacks is null."""

    def chosen(number: int, row: Row | BadRow) -> tuple[int, Row | BadRow]:
        if isinstance(row, BadRow):
            return number, row
        try:
            return number, {name: row[key] for name, key in spelling.items()}
        except KeyError:
            keys = {name: next((k for k in row if _alike(k, name)), "") for name in spelling}
            return number, {name: row[key] if key else None for name, key in keys.items()}

    return itertools.starmap(chosen, records)


def _found(names: Iterable[str], present: Iterable[str]) -> int:
    return sum(any(_alike(key, name) for key in present) for name in names)


def _alike(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()
