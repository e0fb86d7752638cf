"""Nsight Compute's own `.ncu-rep`, through NVIDIA's package or else its command."""

import importlib.util
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

from tritonize.doctor.kernels.record import Kernel, Site
from tritonize.doctor.profile import Profile
from tritonize.doctor.readers import ncu_csv, ncu_metrics
from tritonize.doctor.readers.ncu_pages import is_usable
from tritonize.doctor.readers.numbers import base_unit
from tritonize.doctor.readers.opening import Opened

_MAGIC = b"NVR\0"
_ZSTD = b"\x28\xb5\x2f\xfd"
_FORMAT = "Nsight Compute report"
_PAYLOAD_SIZE = 5
"""The field of a block's header, in NVIDIA's ProfilerReport.proto."""
_SECONDS = 20.0
_BYTES_PER_SECOND = 1 << 20
_BY_HAND = "ncu --import FILE --csv --page raw > profile.csv"


def recognises(opened: Opened) -> bool:
    # A `.ncu-repz` shows nothing but its compression.
    return opened.head.startswith((_MAGIC, _ZSTD))


def read(opened: Opened) -> Profile:
    from tritonize.environment.commands import find_tool, run

    with tempfile.TemporaryDirectory() as folder:
        # Both of NVIDIA's readers go by a file's ending.
        packed = opened.head.startswith(_ZSTD)
        report, out = Path(folder, "report.ncu-rep" + "z" * packed), Path(folder, "out")
        with opened.binary() as source, report.open("wb") as copy:
            shutil.copyfileobj(source, copy)
        if not packed and not _is_whole(report):
            raise opened.refusal("this Nsight Compute report is cut short or damaged.")
        seconds = _SECONDS + report.stat().st_size / _BYTES_PER_SECOND
        failure = None
        if importlib.util.find_spec("ncu_report"):
            child = str(Path(__file__).with_name("ncu_report_child.py"))
            known = ",".join(ncu_metrics.METRICS)
            ran = run(sys.executable, "-P", child, str(report), str(out), known, seconds=seconds)
            if not (failure := ran.failure):
                return _profile(opened, json.loads(out.read_text()))
        if ncu := find_tool("ncu"):
            page = ("--csv", "--page", "raw", "--print-units", "base", "--log-file", str(out))
            ran = run(ncu, "--import", str(report), *page, seconds=seconds)
            printed = Opened(out)
            printed.name = opened.name
            if not (failure := ran.failure):
                return Profile(_FORMAT, kernels=ncu_csv.read(printed).kernels)
    if failure:
        what = "zstd data that is no Nsight Compute report" if packed else "damaged"
        raise opened.refusal(
            f"NVIDIA's reader failed ({failure}): the file is {what}, or from a newer version. "
            f"Where it was recorded, run `{_BY_HAND}`."
        )
    raise opened.refusal(
        "reading an Nsight Compute report takes `pip install 'tritonize[ncu]'` or an installed "
        f"ncu. Or, where it was recorded, run `{_BY_HAND}`."
    )


def _is_whole(report: Path) -> bool:
    """NVIDIA's readers give what they can of a cut report, and do not say that it is cut."""
    size = report.stat().st_size
    with report.open("rb") as file:
        file.seek(len(_MAGIC))
        file.seek(int.from_bytes(file.read(4), "little"), 1)
        blocks = 0
        while file.tell() < size:
            length = file.read(4)
            end, payload = file.tell() + int.from_bytes(length, "little"), 0
            if len(length) < 4 or not file.tell() < end <= size:
                return False
            while file.tell() < end:
                key, value = _varint(file), _varint(file)
                if key & 7 == 2:
                    file.seek(min(value, size), 1)
                elif key == _PAYLOAD_SIZE << 3:
                    payload = value
                elif key & 7 or not key:
                    return False
            file.seek(end + min(payload, size))
            blocks += 1
        return blocks > 0 and file.tell() == size


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = (file.read(1) or b"\0")[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value


def _profile(opened: Opened, results: list[dict[str, Any]]) -> Profile:
    if not results:
        raise opened.refusal("this Nsight Compute report holds no kernel's results.")
    return Profile(_FORMAT, kernels=[_kernel(result) for result in results])


def _kernel(result: dict[str, Any]) -> Kernel:
    kernel = Kernel(
        result["name"],
        triton=None if result["flat"] else False,
        arch=result["arch"],
        sites={rule: Site(location) for rule, location in result["sites"].items()},
    )
    values = {name: value * base_unit(unit)[0] for name, (value, unit) in result["metrics"].items()}
    ncu_metrics.fill(kernel, {name: value for name, value in values.items() if is_usable(value)})
    return kernel
