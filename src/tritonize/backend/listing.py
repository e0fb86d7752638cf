"""What became of each graph, and the warning for what stays in PyTorch."""

import itertools
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

# The vendor's kernels for these are a choice, and no gap.
_VENDOR = re.compile(r"aten::(\w*(conv|attention)\w*|(add|badd)?b?mm|(add)?mv|matmul|linear)")


class FallbackWarning(UserWarning):
    """Part of a model runs in PyTorch."""


@dataclass(eq=False)
class GraphReport:
    """One of Dynamo's graphs. It fills as the graph runs."""

    name: str
    kernels: int = 0
    """Distinct kernels, over all its files."""
    compilations: int = 0
    seconds: float = 0.0
    """Spent compiling, tuning and checking."""
    checked: int = 0
    """The compilations that passed `check`."""
    torch_ops: list[str] = field(default_factory=list)
    """Ops that run in PyTorch, the vendor's matmuls and convolutions among them."""
    fallbacks: list[str] = field(default_factory=list)
    """Why the graph, or a stretch of it, runs in PyTorch."""
    files: list[Path] = field(default_factory=list)
    """What `output_dir` got."""
    skipped: list[str] = field(default_factory=list)
    """What an option asked for and could not be done. The kernels run all the same."""

    def leave(self, ops: Iterable[str]) -> None:
        self.torch_ops = list(dict.fromkeys([*self.torch_ops, *ops]))

    def fall_back(self, reason: str) -> None:
        self.fallbacks += [reason] * (reason not in self.fallbacks)

    def warn(self) -> None:
        """Once for all that no earlier warning has named."""
        for item in self.skipped:
            if (message := f"tritonize could not {item}.") not in _warned:
                _warned.add(message)
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        gaps = [op for op in self.torch_ops if not _VENDOR.fullmatch(op)]
        if news := [item for item in [*gaps, *self.fallbacks] if item not in _warned]:
            _warned.update(news)
            message = f"tritonize leaves to PyTorch, in {self.name}: {'; '.join(news)}."
            advice = "tritonize.backend.reports() has the whole list."
            warnings.warn(f"{message} {advice}", FallbackWarning, stacklevel=2)


_reports: list[GraphReport] = []
_warned: set[str] = set()
_numbers = itertools.count()


def new_report() -> GraphReport:
    _reports.append(GraphReport(f"graph{next(_numbers)}"))
    return _reports[-1]


def reports(clear: bool = False) -> list[GraphReport]:
    """One for each graph of this process, in order. `clear` starts the list, and warnings, anew."""
    found = list(_reports)
    if clear:
        _reports.clear()
        _warned.clear()
    return found
