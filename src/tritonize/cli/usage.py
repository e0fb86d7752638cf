"""How a command's help is printed."""

import re
from typing import Any

from typer.core import TyperCommand

_TYPED_ARGUMENT = re.compile(r"(?m)^(  [A-Z]+) <[\w\[\]]+>")


class Command(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        """Without the Python types that Typer writes after arguments."""
        return _TYPED_ARGUMENT.sub(lambda row: row[1].ljust(len(row[0])), super().get_help(ctx))
