"""Refuse a misspelt option of the checker, in the name of the function that the user called."""

import dataclasses
import difflib
from collections.abc import Iterable, Sequence

from tritonize.errors import InputError
from tritonize.verify.trial import Options

_FIELDS = [field.name for field in dataclasses.fields(Options)]
_PRIVATE = ("own", "needs_kernel", "shrink")
"""They are accepted, but never offered."""


def require_known(caller: str, given: Iterable[str], others: Sequence[str] = ()) -> None:
    """`others` are the keywords that `caller` takes beside the fields of `Options`."""
    offered = sorted({*_FIELDS, *others} - {*_PRIVATE})
    for name in given:
        if name not in _FIELDS and name not in others:
            closest = difflib.get_close_matches(str(name), offered, n=1)
            hint = f" Did you mean {closest[0]!r}?" if closest else ""
            raise InputError(
                f"{caller} has no option {name!r}.{hint} It takes {', '.join(offered)}."
            )
