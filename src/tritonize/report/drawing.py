"""What all charts share: colours that hold on light and dark, axes, and SVG that never varies."""

import contextlib
import html
import io
import itertools
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from tritonize.records.measurement import AUTOTUNED
from tritonize.records.timing import COMPILED, EAGER, TRITON
from tritonize.report.wording import printable

INK = "#747c86"
"""Equally far from white and from near black, for an image that cannot know its background."""
WIDTH = 5.0
"""Of one panel, in inches. It is still legible on a phone."""
MARGINS = (0.7, 0.5, 0.2, 0.12)
"""Of a plot with both axes labelled, for `axes_in`."""

_SETTINGS = {
    "svg.fonttype": "none",  # text stays text
    "text.parse_math": False,  # a name may hold dollar signs
    "font.size": 10,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": INK,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": INK,
    "ytick.color": INK,
    "xtick.labelsize": 9,
    "ytick.labelsize": 9,
    "grid.color": INK,
    "grid.alpha": 0.22,
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.5,
    "lines.markersize": 5,
    "lines.markeredgewidth": 0,
}
_FONTS = "-apple-system, 'Segoe UI', 'Helvetica Neue', Arial, sans-serif"


@dataclass(frozen=True)
class Look:
    """A shape goes with each colour, for readers who cannot tell the colours apart."""

    colour: str
    marker: str
    glyph: str


_FIXED = {
    EAGER: Look("#8c959f", "s", "\u25a0"),
    COMPILED: Look("#e08a1e", "^", "\u25b2"),
    AUTOTUNED: Look("#b5651d", "v", "\u25bc"),
    TRITON: Look("#2f81f7", "o", "\u25cf"),
}
_OTHERS = (
    Look("#16a085", "D", "\u25c6"),
    Look("#a371f7", "P", "\u271a"),
    Look("#db61a2", "X", "\u2716"),
    Look("#7f9a1f", "<", "\u25c0"),
    Look("#22a7c8", ">", "\u25b6"),
    Look("#e5604d", "*", "\u2605"),
)


def looks_of(contenders: Sequence[str]) -> dict[str, Look]:
    others = itertools.cycle(_OTHERS)
    return {name: _FIXED.get(name) or next(others) for name in contenders}


@contextlib.contextmanager
def canvas(width: float, height: float) -> Iterator[Figure]:
    """Draw, and call `svg_of`, inside it. The user's matplotlibrc has no say."""
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        # The reader's browser draws the letters, so it is no matter which ones matplotlib lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield Figure(figsize=(width, height))


def axes_in(figure: Figure, left: float, bottom: float, right: float, top: float) -> Axes:
    """With margins in inches. A layout engine would be slower, and depend on the fonts here."""
    width, height = figure.get_size_inches()
    return figure.add_axes(
        (left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height)
    )


def svg_of(figure: Figure, name: str, tips: Mapping[str, str] | None = None) -> str:
    """The `<svg>` element, with `tips` to show over the artists of those ids.

    `name` keeps its ids apart from those of other charts on one page.
    """
    text = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context({"svg.hashsalt": name}):
        figure.savefig(text, format="svg", dpi=200, transparent=True, metadata=metadata)

    def group(found: re.Match[str]) -> str:
        if tips and found[1] in tips:
            return f'<g class="mark"><title>{html.escape(printable(tips[found[1]]))}</title>'
        return f'<g class="{found[1]}">' if found[1].isalpha() else "<g>"

    element = re.sub(r'<g id="([^"]*)">', group, text.getvalue()[text.getvalue().index("<svg") :])
    fonts = f"<style>text{{font-family:{_FONTS}!important}}</style>"
    return element.replace("<defs>", f"{fonts}<defs>", 1)


def log_axis(axis: Axis, low: float, high: float, label: str, unit: str = "") -> None:
    """A logarithmic axis with at most seven round ticks, in plain text."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log", f"{axis.axis_name}lim": (low, high)})  # type: ignore[attr-defined]
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        ticks = [
            t for power in powers for step in steps if low <= (t := step * 10.0**power) <= high
        ]
        if len(ticks) <= 7:
            break
    axis.set_major_locator(FixedLocator(ticks[:: max(1, math.ceil(len(ticks) / 7))]))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: _short(value) + unit))
    axis.set_label_text(label)
    axis.grid(True)


def _short(value: float) -> str:
    for prefix, size in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= size:
            return f"{value / size:g}{prefix}"
    return f"{value:g}"
