"""Nsight Compute's `--csv`: the raw page, the details page, and their summaries."""

from collections.abc import Iterator

from tritonize.doctor.profile import Profile
from tritonize.doctor.readers.ncu_pages import Launch, kernels_of, metric_named
from tritonize.doctor.readers.opening import Opened
from tritonize.doctor.readers.tables import Table, find_tables

_HINT = "Kernel"
# In the order of Launch's fields.
_ABOUT = ("Process Name", "CC", "Grid Size", "Block Size", "Invocations")


def recognises(opened: Opened) -> bool:
    return any(find_tables(opened.head_text, _HINT, _is_header))


def read(opened: Opened) -> Profile:
    launches: list[Launch] = []
    page = "raw"
    for table in find_tables(opened.text, _HINT, _is_header):
        page = "raw" if table.column("Metric Name") is None else "details"
        launches += (_raw if page == "raw" else _details)(opened, table)
    return Profile(f"Nsight Compute CSV, {page} page", kernels=kernels_of(opened, launches))


def _is_header(cells: list[str]) -> bool:
    names = {cell.casefold() for cell in cells}
    has_metrics = "metric name" in names or any("__" in name for name in names)
    return "kernel name" in names and has_metrics


def _cell(cells: list[str], place: int | None) -> str:
    return cells[place] if place is not None and place < len(cells) else ""


def _rows(opened: Opened, table: Table, width: int) -> Iterator[tuple[int, list[str]]]:
    """Rows of at least `width` cells. Banners and the program's own output are passed over."""
    ident = table.column("ID", "Process ID")
    last = table.first_line
    for number, cells in table.rows():
        line = table.lines[number - table.first_line - 1].strip()
        quoted = line.startswith('"') and line[1:2].isdigit()
        ours = quoted or (_cell(cells, ident).isdigit() and len(cells) > 4)
        if ours and (len(cells) < width or line.count('"') % 2):
            raise opened.refusal(f"line {number} is cut short.")
        if len(cells) >= width and not line.startswith("=="):
            last = number
            yield number, cells
    if last == table.first_line:
        raise opened.refusal(f"no row follows the header in line {last}: it is cut short or empty.")


def _raw(opened: Opened, table: Table) -> Iterator[Launch]:
    name, about = table.column("Kernel Name"), [table.column(title) for title in _ABOUT]
    metrics = [(at, m) for at, title in enumerate(table.header) if (m := metric_named(title, ""))]
    units: list[str] | None = None
    width = max(at for at, title in enumerate(table.header) if title) + 1
    # A spreadsheet drops the empty cells that end a row, which in the row of units are many.
    first = next(table.rows(), None)
    if first and not _cell(first[1], name):
        units = first[1]
    elif table.lines and set(table.lines[0].strip()) - {'"'} == {table.delimiter}:
        units = []
    for number, cells in _rows(opened, table, width):
        if not _cell(cells, name):
            continue
        if units is None:
            raise opened.refusal(
                f"the row of units is missing after the header in line {table.first_line}."
            )
        launch = Launch(_cell(cells, name), number, *_about(cells, about))
        for place, metric in metrics:
            launch.add(metric, _cell(units, place), cells[place], number)
        yield launch


def _about(cells: list[str], places: list[int | None]) -> tuple[str, str, str, str, str]:
    process, capability, grid, block, invocations = (_cell(cells, place) for place in places)
    return process, capability, grid, block, invocations


def _details(opened: Opened, table: Table) -> list[Launch]:
    name, section, label, unit, remark = map(
        table.column,
        ("Kernel Name", "Section Name", "Metric Name", "Metric Unit", "Rule Description"),
    )
    value = table.column("Metric Value", "Average")
    if value is None or unit is None:
        raise opened.refusal(
            f"the header in line {table.first_line} lacks the values or the units."
        )
    about = [table.column(title) for title in _ABOUT]
    # A summary has no ID, and one entry for each shape of launch.
    keys = [*map(table.column, ("ID", "Process ID", "Device"))]
    keys += [name, *about] if keys[0] is None else []
    launches: dict[tuple[str, ...], Launch] = {}
    for number, cells in _rows(opened, table, value + 1):
        if not _cell(cells, name):
            continue
        key = tuple(_cell(cells, place) for place in keys)
        if key not in launches:
            launches[key] = Launch(_cell(cells, name), number, *_about(cells, about))
        launch, measure = launches[key], _cell(cells, unit)
        launch.sections.add(_cell(cells, section))
        launch.add(metric_named(_cell(cells, label), measure), measure, cells[value], number)
        if said := _cell(cells, remark):
            launch.remarks.append(said)
    return list(launches.values())
