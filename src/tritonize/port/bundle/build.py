"""Build a bundle in workers. Nothing here imports torch."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tritonize.errors import InputError
from tritonize.problem.spec import ProblemSpec
from tritonize.records.bundle import BundleSummary
from tritonize.targets import Target


def require_buildable(folder: Path, force: bool) -> None:
    if folder.exists() and not force:
        raise InputError(f"{folder} exists. Add --force to replace it.")


def build_bundle(
    specs: Sequence[ProblemSpec],
    targets: Sequence[Target],
    folder: Path,
    *,
    force: bool,
    progress: Callable[[str], None],
) -> BundleSummary:
    raise NotImplementedError
