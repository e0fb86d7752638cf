"""What every page shares: one style, one script, and text that stays text."""

import base64
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import jinja2
from markupsafe import Markup

from tritonize.records import figures
from tritonize.report import wording
from tritonize.version import __version__

_FILTERS = (
    wording.absence,
    figures.byte_size,
    figures.counted,
    wording.factor,
    wording.inputs_of,
    wording.microseconds,
    figures.percent,
    wording.reasons,
    wording.shortened,
)


def rendered(template: str, filters: Iterable[Callable[..., Any]], /, **values: Any) -> str:
    loader = jinja2.PackageLoader("tritonize.report")
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
    )
    environment.filters.update({function.__name__: function for function in (*_FILTERS, *filters)})
    style, script = (Markup(loader.get_source(environment, f"page.{x}")[0]) for x in ("css", "js"))
    return environment.get_template(template).render(
        version=__version__,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **values,
    )
