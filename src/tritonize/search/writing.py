"""Finish a generated file, and write it without ever losing someone's work."""

import os
from collections.abc import Sequence
from pathlib import Path

from tritonize.compiler.emit.text import docstring, formatted
from tritonize.errors import InputError
from tritonize.records.files import replace_file
from tritonize.records.generated import Generated
from tritonize.records.optimization import Optimization, TableEntry
from tritonize.records.stamp import checksum, provenance, stamped
from tritonize.records.timing import Timing

_LONGEST_LIMIT = 300
_FORWARD_ONLY = "Forward only: under autograd it may drop gradients without an error."


def with_table(generated: Generated, entries: Sequence[TableEntry]) -> str:
    """The source, with these configurations in its table."""
    name = generated.runtime_names["TUNED"]
    table = {(entry.kernel, entry.gpu, entry.size_class): entry.config for entry in entries}
    return generated.source.replace(f"\n{name} = {{}}\n", "\n" + formatted(f"{name} = {table}"))


def finished(source: str, record: Optimization, origin: str) -> str:
    """The file: its evidence, the source as it was checked, and a checksum of both."""
    takes = "\n".join(
        ["It takes any sizes that obey these rules:", *(f"- {x}" for x in record.domain)]
    )
    form = "as Triton kernels" if record.kernels else "as PyTorch calls, with no kernel"
    passes = "Forward and backward." if record.backward else "Forward only."
    mishaps = [f"- {' '.join(line.split())[:_LONGEST_LIMIT]}" for line in record.mishaps()]
    paragraphs = [
        f"{record.name}: {origin} {form}. {passes}",
        takes if record.domain else "",
        "\n".join([record.routing(), *mishaps]),
        f"Left to PyTorch: {', '.join(record.torch_ops)}." if record.torch_ops else "",
        record.checked().summary(),
        _measured(record.timing, record.backward) if record.timing else "Not timed, and not tuned.",
        "\n".join(record.portability()),
    ]
    return stamped(f"{docstring(paragraphs)}\n\n{source}\n")


def finished_foreign(source: str, record: Optimization, origin: str, author: str) -> str:
    """As `finished`, for code that tritonize only checked. `author` is a sentence."""
    limits = [f"- {' '.join(str(limit).split())[:_LONGEST_LIMIT]}" for limit in record.limits]
    unchecked = "It has a backward pass." if record.backward else _FORWARD_ONLY
    paragraphs = [
        f"{record.name}: {origin} as Triton kernels. {author}",
        f"{record.checked().summary()} "
        + ("Gradients were checked too." if record.method.gradients else unchecked),
        "It states no domain: nothing is known of other dtypes, ranks or modes than the example's.",
        "\n".join(["It raised on these inputs:", *limits]) if limits else "",
        f"Left to PyTorch: {', '.join(record.torch_ops)}." if record.torch_ops else "",
        _measured(record.timing, record.backward) if record.timing else "Not timed.",
        "\n".join(record.portability()),
    ]
    return stamped(f"{docstring(paragraphs)}\n\n{source}\n", adopted=True)


def _measured(timing: Timing, backward: bool = False) -> str:
    lines = [
        f"Measured at the example's size on an {timing.gpu}, with torch {timing.torch_version} "
        f"and Triton {timing.triton_version}, from a cold L2 cache{', both passes' * backward}:"
    ]
    for contender in timing.contenders:
        if contender.device_us:
            share = contender.share_of_copy or 0
            of_copy = f", {share:.0%} of copy bandwidth" * (share >= 0.005)
            lines.append(f"- {contender.name}: {contender.device_us.median:,.1f} us{of_copy}")
    return "\n".join([*lines, timing.reason])


def require_writable(path: Path, force: bool, reference: Path | None = None) -> None:
    """Raise InputError unless writing `path` would replace nothing but our own unedited output."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name the file to write.")
    if not path.absolute().parent.is_dir():
        raise InputError(f"{path}: the folder {path.parent} does not exist. Make it first.")
    if not os.access(path.resolve().parent, os.W_OK):
        raise InputError(f"{path}: the folder is not writable. Name another file.")
    if not path.exists():
        return
    if reference and path.samefile(reference):
        raise InputError(f"{path} is the reference itself. Name another file to write.")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Name another file to write.")
    if force:
        return
    try:
        whose = provenance(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Name another file, or pass --force.") from None
    if whose not in ("ours", "adopted"):
        why = (
            "was edited after tritonize wrote it"
            if whose == "edited"
            else "was not written by tritonize"
        )
        raise InputError(f"{path} {why}. Name another file, or pass --force to replace it.")


def require_ours(candidate: Path) -> None:
    """For an output that also competes: it might lose, and not even --force should cost it then."""
    if candidate.is_file() and provenance(candidate) not in ("ours", "adopted"):
        raise InputError(f"{candidate} is a candidate, and the winner would replace it. Give -o.")


def write(path: Path, text: str, force: bool = False, reference: Path | None = None) -> None:
    require_writable(path, force, reference)
    replace_file(path, text.encode())


def stored_by_content(folder: Path, source: str) -> Path:
    """Kernels must be in a real file, since `triton.jit` reads their source from it."""
    path = folder / f"candidate_{checksum(source)}.py"
    write(path, source, force=True)
    return path
