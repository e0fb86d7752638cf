"""Delimited tables among other output, whatever their delimiter."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Table:
    """A header, and every line after it up to the next header: rows, and whatever else."""

    header: list[str]
    delimiter: str
    first_line: int
    """The header's, from 1."""
    lines: list[str] = field(repr=False)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each line that is not blank, with its number. Rows may be ragged."""
        for number, line in enumerate(self.lines, self.first_line + 1):
            cells = split_row(line, self.delimiter)
            if any(cells):
                yield number, cells

    def column(self, *names: str) -> int | None:
        """The place of the first of these names that the header has, in any case."""
        header = [cell.casefold() for cell in self.header]
        return next((header.index(n.casefold()) for n in names if n.casefold() in header), None)


def find_tables(text: str, hint: str, is_header: Callable[[list[str]], bool]) -> Iterator[Table]:
    """The tables whose header `is_header` accepts.

    `hint` is a word that every such header holds, in any case: only lines with it are split.
    """
    lines, hint = text.split("\n"), hint.casefold()
    found: tuple[list[str], str, int] | None = None
    for number, line in enumerate(lines, 1):
        if hint not in line.casefold():
            continue
        for delimiter in DELIMITERS:
            if delimiter in line and is_header(cells := split_row(line, delimiter)):
                if found:
                    yield Table(*found, lines[found[2] : number - 1])
                found = cells, delimiter, number
                break
    if found:
        yield Table(*found, lines[found[2] :])


def split_row(line: str, delimiter: str) -> list[str]:
    """The stripped cells of one line. Alone, so that a stray quote cannot swallow the next."""
    try:
        cells = next(
            csv.reader([line.strip("\r\ufeff")], delimiter=delimiter, skipinitialspace=True)
        )
    except (csv.Error, StopIteration):
        return []
    return [cell.strip() for cell in cells]
