"""Named rows of figures for a terminal of any width. No name or figure is ever cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.text import Text

_GAP = 2


@dataclass
class Columns:
    """A name that is too long gets a line of its own. Where no table fits, rows become lists."""

    corner: str
    titles: Sequence[str]
    rows: list[tuple[str, Sequence[str], str]] = field(default_factory=list)

    def add(self, name: str, *cells: str, style: str = "") -> None:
        """A row may have fewer cells than there are titles."""
        self.rows.append((name, cells, style))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        rows = [(self.corner, self.titles, "bold"), *self.rows]
        widths = [
            _GAP + max(len(cells[index]) for _, cells, _ in rows if index < len(cells))
            for index in range(len(self.titles))
        ]
        room = options.max_width - sum(widths)
        if room < len(self.corner):
            yield from self._lists()
            return
        indent = max(cell_len(name) for name, _, _ in rows if cell_len(name) <= room)
        for name, cells, style in rows:
            start = name + " " * (indent - cell_len(name))
            if cell_len(name) > room:
                yield Text(name, style, overflow="fold")
                start = " " * indent
            yield Text(start + "".join(map(str.rjust, cells, widths)), style)

    def _lists(self) -> Iterator[Text]:
        for name, cells, style in self.rows:
            yield Text(f"{self.corner} {name}".strip(), style or "bold", overflow="fold")
            whole = len(cells) == len(self.titles)
            for title, cell in zip(self.titles, cells, strict=False):
                if cell:
                    yield Text(f"  {title}: {cell}" if whole else f"  {cell}", style)
