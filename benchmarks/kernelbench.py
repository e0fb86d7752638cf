"""Run `tritonize suite` on KernelBench's odd problems of levels 1 and 2, and sum up. Needs a GPU.

python benchmarks/kernelbench.py CHECKOUT -o DIR [--sample | --only 1:19,21 ...] [--tf32]
python benchmarks/kernelbench.py -o DIR --summary [--tf32]
python benchmarks/kernelbench.py CHECKOUT -o DIR --their-test 10

CHECKOUT holds KernelBench/level1/N_name.py. Problems are picked by file name, and no other is
opened. The same command goes on where the last one stopped.
"""

import argparse
import importlib.util
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from tritonize.records.measurement import Measurement
from tritonize.records.timing import COMPILED, EAGER, TRITON
from tritonize.suite import folder

Number = tuple[int, int]
"""A level, and a problem's number in it."""

SAMPLE = {
    *((1, n) for n in (1, 33, 43, 51, 57, 73, 85, 91)),
    *((2, n) for n in (1, 9, 27, 49, 55, 67, 73)),
}
VENDOR = re.compile(r"conv|mm$|matmul|linear|einsum|mv$|attention|cudnn|cublas")
SLOW = 0.95
# Their test draws inputs and parameters on one CPU core.
MOST_BYTES_FOR_THEIR_TEST = 2.5e9
# Their package imports these to ask language models. Their test uses none, so none is loaded.
UNUSED_BY_THEIR_TEST = ("dotenv", "openai", "litellm", "requests")


@dataclass(frozen=True)
class Row:
    number: Number
    name: str
    run: dict[str, Measurement]

    @property
    def ours(self) -> Measurement:
        return self.run[TRITON]

    def time(self, contender: str) -> float | None:
        record = self.run.get(contender)
        return record.device_us.median if record and record.trusted and record.device_us else None

    @property
    def ratio(self) -> float | None:
        """The better baseline's time over ours. Both must be known, or it would flatter us."""
        eager, compiled, ours = map(self.time, (EAGER, COMPILED, TRITON))
        return min(eager, compiled) / ours if eager and compiled and ours else None

    @property
    def vendor_calls(self) -> list[str]:
        return [op for op in self.ours.torch_ops if VENDOR.search(op)]

    @property
    def label(self) -> str:
        return "{}:{}".format(*self.number)

    @property
    def verdict(self) -> str:
        return "failed" if self.ours.checked == "unchecked" else self.ours.checked

    @property
    def remarks(self) -> list[str]:
        """Why it is not correct, has no ratio, or was checked less than usual."""
        ours = self.ours
        gaps = [f"{name}: {m.gap}" for name, m in self.run.items() if m.gap]
        gaps *= ours.machine.kind != "none"
        said = [x for x in ours.notes if re.search("^Unverifiable|memory|Float64|lack of time", x)]
        own = [ours.gap or ""] * (not gaps and ours.checked in ("wrong", "unchecked"))
        return [*own, *gaps, *(flag.detail for flag in ours.flags), *said]

    def __str__(self) -> str:
        times = "".join(cell(self.time(name), 9, ",.0f") for name in (EAGER, COMPILED, TRITON))
        left = f"keeps {', '.join(self.ours.torch_ops)}" * bool(self.ours.torch_ops)
        return (
            f"{self.label:<5}{self.name[:26]:<27}{self.verdict:<12}{times}"
            f"{cell(self.ratio, 7, '.2f')}{cell(self.ours.seconds, 5, '.0f')}  "
            + "; ".join(filter(None, [self.ours.route, left]))
        ).rstrip()


def cell(value: float | None, width: int, form: str) -> str:
    return ("-" if value is None else format(value, form)).rjust(width)


def numbered(path: str) -> Number | None:
    found = re.search(r"level(\d+)/(\d+)_[^/]*$", path)
    return (int(found[1]), int(found[2])) if found else None


def numbers(text: str) -> set[Number]:
    if not re.fullmatch(r"\d+:\d+(,\d+)*", text):
        raise argparse.ArgumentTypeError(f"write LEVEL:N or LEVEL:N,N,..., not {text!r}")
    level, _, listed = text.partition(":")
    return {(int(level), int(n)) for n in listed.split(",")}


def problem_files(checkout: Path) -> dict[Number, Path]:
    files = checkout.absolute().glob("KernelBench/level*/*.py")
    found = {number: file for file in files if (number := numbered(file.as_posix()))}
    if not {1, 2} <= {level for level, n in found if n % 2}:
        sys.exit(f"{checkout} lacks KernelBench/level1/N_name.py or KernelBench/level2/N_name.py.")
    return dict(sorted(found.items()))


def add_choices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sample", action="store_true", help="The fixed sample of 15.")
    parser.add_argument(
        "--only", type=numbers, action="append", default=[], help="As in 1:19,21. May be repeated."
    )


def chosen_by(options: argparse.Namespace) -> set[Number]:
    """Empty if no choice was made."""
    return set().union(*options.only, SAMPLE if options.sample else ())


def offered(checkout: Path, chosen: set[Number]) -> dict[Number, Path]:
    """The odd problems of levels 1 and 2, and those that were chosen."""
    files = problem_files(checkout)
    if missing := sorted(chosen - files.keys()):
        sys.exit("There is no problem {}:{}.".format(*missing[0]))
    odd = {(level, n) for level, n in files if level <= 2 and n % 2}
    return {number: files[number] for number in sorted(odd | chosen)}


def run_suite(options: argparse.Namespace, chosen: set[Number]) -> int:
    # A problem's name depends on the folder that all paths share, so both levels are always given.
    command = [sys.executable, "-m", "tritonize", "suite", "-o", options.output]
    command += offered(options.checkout, chosen).values()
    for level, n in sorted(chosen):
        command += ["--only", f"level{level}/{n}_*"]
    flags = {
        "--tf32": options.tf32,
        "--retry-failed": options.retry_failed,
        "--no-port": not options.port,
    }
    command += [flag for flag, given in flags.items() if given]
    for flag, value in {"--budget": options.budget, "--jobs": options.jobs}.items():
        command += [flag, str(value)] * (value is not None)
    return subprocess.run(command, stdout=subprocess.DEVNULL).returncode


def stored_rows(options: argparse.Namespace, chosen: set[Number]) -> list[Row]:
    """The last run of each problem, so that every ratio is from one piece."""
    rows = {}
    for run in folder.whole_runs(options.output, lambda text: print(text, file=sys.stderr)):
        case, by_name = run[0].case, {m.contender: m for m in run}
        number = numbered(case.problem)
        wanted = number and (number in chosen or not chosen)
        if number and wanted and case.tf32 == options.tf32 and TRITON in by_name:
            rows[number] = Row(number, case.problem.partition("_")[2], by_name)
    return [rows[number] for number in sorted(rows)]


def print_rows(rows: list[Row]) -> None:
    print(f"{'':<32}{'verdict':<12}{'eager us':>9}{'compile':>9}{'ours':>9}{'ratio':>7}{'s':>5}")
    for row in rows:
        print(row)
        for remark in row.remarks[:2]:
            print(f"     {' '.join(remark.split())[:200]}")


def print_summary(rows: list[Row]) -> None:
    def listed(some: list[Row]) -> str:
        return f"{len(some)}" + f" ({' '.join(row.label for row in some)})" * bool(some)

    by_verdict = {
        verdict: [row for row in rows if row.verdict == verdict]
        for verdict in ("correct", "unverifiable", "wrong", "failed")
    }
    correct = by_verdict.pop("correct")
    others = ", ".join(f"{verdict} {listed(some)}" for verdict, some in by_verdict.items())
    devices = ", ".join(sorted({row.ours.machine.device or "no GPU" for row in rows}))
    print(f"\n{len(rows)} problems on {devices}: correct {len(correct)}, {others}.")
    # The time of an unverifiable file may be that of a shortcut, so it is in no mean.
    if ratios := {row.number: row.ratio for row in correct if row.ratio}:
        levels = ", ".join(
            f"level {level} "
            f"{statistics.geometric_mean(x for (at, _), x in ratios.items() if at == level):.3f}x"
            for level in sorted({level for level, _ in ratios})
        )
        print(
            f"Geometric mean over the better of eager and torch.compile, of {len(ratios)} correct: "
            f"{statistics.geometric_mean(ratios.values()):.3f}x ({levels})."
        )
        print(f"Under {SLOW}x: {listed([row for row in rows if (row.ratio or 1) < SLOW])}.")
    print(f"Correct, but without a ratio: {listed([row for row in correct if not row.ratio])}.")
    print(f"Keep a vendor call: {listed([row for row in rows if row.vendor_calls])}.")
    if seconds := [row.ours.seconds for row in rows if row.ours.seconds]:
        print(f"Median seconds to optimize, beside the others: {statistics.median(seconds):.1f}.")


def their_verdict(checkout: Path, reference: Path, source: str, tf32: bool) -> str:
    """In a process of its own. Empty if the file passes."""
    absent = [name for name in ("tqdm",) if not importlib.util.find_spec(name)]
    sys.modules.update({name: mock.MagicMock() for name in (*UNUSED_BY_THEIR_TEST, *absent)})
    sys.path.insert(0, str(checkout / "src"))
    os.dup2(2, 1)
    import torch
    from kernelbench.eval import eval_kernel_against_ref

    torch.backends.cuda.matmul.allow_tf32 = tf32
    try:
        result = eval_kernel_against_ref(
            reference.read_text(), source, backend="triton", device=torch.device("cuda", 0)
        )
    except Exception as error:
        return f"their test raised {error!r}"
    if result is None or result.correctness:
        return "their test gave no result" * (result is None)
    return str({k: v for k, v in result.metadata.items() if k not in ("hardware", "device")})[:300]


def their_test(options: argparse.Namespace, rows: list[Row]) -> int:
    """On files that are evenly spread over the correct ones, and chosen before any is run."""
    if not (options.checkout / "src/kernelbench/eval.py").is_file():
        sys.exit(f"{options.checkout} lacks src/kernelbench/eval.py.")
    files = problem_files(options.checkout)

    def is_small(row: Row) -> bool:
        line = row.ours.roofline
        return not line or line.costs.compulsory_bytes <= MOST_BYTES_FOR_THEIR_TEST

    able = [row for row in rows if row.verdict == "correct" and row.ours.source]
    small = list(filter(is_small, able))
    able = small if len(small) >= options.their_test else able
    count = min(options.their_test, len(able))
    picked = [able[k * len(able) // count] for k in range(count)]
    spawn, passed = multiprocessing.get_context("spawn"), 0
    with ProcessPoolExecutor(options.jobs or 5, spawn, max_tasks_per_child=1) as pool:
        verdicts = [
            pool.submit(
                their_verdict, options.checkout, files[row.number], row.ours.source, options.tf32
            )
            for row in picked
        ]
        for row, verdict in zip(picked, verdicts, strict=True):
            fault = repr(error) if (error := verdict.exception()) else verdict.result()
            passed += not fault
            print(f"{row.label:<5}{row.name[:40]:<41}{fault or 'passes'}", flush=True)
    print(f"{passed} of {count} pass KernelBench's own test.")
    return int(passed < options.their_test)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("checkout", nargs="?", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, help="The suite's folder.")
    add_choices(parser)
    parser.add_argument("--tf32", action="store_true")
    parser.add_argument("--budget", type=float, metavar="SECONDS")
    parser.add_argument("-j", "--jobs", type=int)
    parser.add_argument("--retry-failed", action="store_true")
    parser.add_argument("--port", action="store_true", help="Compile for other GPUs too.")
    parser.add_argument("--summary", action="store_true", help="Run nothing: print what is stored.")
    parser.add_argument("--brief", action="store_true", help="Leave out the line for each problem.")
    parser.add_argument(
        "--their-test", type=int, metavar="N", help="Test N stored files their way."
    )
    options = parser.parse_args()
    if not (options.checkout or options.summary) or (options.their_test and not options.checkout):
        parser.error("name the KernelBench checkout")
    chosen = chosen_by(options)
    status = 0
    if not (options.summary or options.their_test) and (status := run_suite(options, chosen)) == 2:
        return status
    if not (rows := stored_rows(options, chosen)):
        sys.exit(f"{options.output} holds no such results.")
    if options.their_test:
        return their_test(options, rows)
    if not options.brief:
        print_rows(rows)
    print_summary(rows)
    return status


if __name__ == "__main__":
    sys.exit(main())
