"""Layouts for a terminal of any width. No name or figure is cut, and no line ends in a space."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

_GAP = 2
_WIDEST = 110
_NARROWEST = 30
"""Beside a long label, words need this much room."""


@dataclass(frozen=True)
class Hanging:
    """Words that wrap under their own start, or under the label where room is short."""

    label: str | Text
    text: Text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        label, text, width = self.label, self.text, min(options.max_width, _WIDEST)
        indent = cell_len(str(label))
        if width - indent < min(3 * indent, _NARROWEST):
            label, text, indent = "", Text.assemble(label, text), min(indent, _GAP)
        for line in text.wrap(console, width - indent, overflow="fold"):
            whole = Text.assemble(label, line)
            whole.rstrip()
            yield whole
            label = " " * indent


@dataclass
class Columns:
    """A name that is too long gets a line of its own. Where no table fits, rows become lists."""

    corner: str
    titles: Sequence[str]
    rows: list[tuple[str, Sequence[str], str, str]] = field(default_factory=list)

    def add(self, name: str, *cells: str, style: str = "", remark: str = "") -> None:
        """A row may have fewer cells than there are titles. A remark is free text after them."""
        self.rows.append((name, cells, style, remark))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows = [(self.corner, self.titles, "bold", ""), *self.rows]
        widths = [
            _GAP + max(len(cells[index]) for _, cells, *_ in rows if index < len(cells))
            for index in range(len(self.titles))
        ]
        room = options.max_width - sum(widths)
        if room < len(self.corner):
            yield from self._lists()
            return
        indent = max(cell_len(name) for name, *_ in rows if cell_len(name) <= room)
        for name, cells, style, remark in rows:
            start = name + " " * (indent - cell_len(name))
            if cell_len(name) > room:
                yield Hanging("", Text(name, style))
                start = " " * indent
            line = (start + "".join(map(str.rjust, cells, widths))).rstrip()
            left = options.max_width - cell_len(line) - _GAP
            if remark and left >= min(cell_len(remark), _NARROWEST):
                yield Hanging(Text(line + " " * _GAP, style), Text(remark, style))
                continue
            if line:
                yield Text(line, style)
            if remark:
                yield Hanging("    ", Text(remark, style))

    def _lists(self) -> RenderResult:
        if self.corner:
            yield Text(f"{self.corner}:", "bold")
        for name, cells, style, remark in self.rows:
            yield Hanging("", Text(name.strip(), style or "bold"))
            whole = len(cells) == len(self.titles)
            for title, cell in zip(self.titles, cells, strict=False):
                if cell:
                    yield Text(f"  {title}: {cell}" if whole else f"  {cell}", style)
            if remark:
                yield Hanging("  ", Text(remark, style))
