"""Draw the README's chart from stored records of the built-in suite.

python benchmarks/chart.py RESULTS -o docs/chart.svg
"""

import argparse
import sys
from pathlib import Path

from tritonize.errors import InputError
from tritonize.records.store import located, read
from tritonize.report.saving import require_replaceable, save
from tritonize.report.speedups import readme_chart


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, nargs="+", metavar="RESULTS")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="CHART.svg")
    args = parser.parse_args()
    try:
        require_replaceable(args.output, [located(path) for path in args.results])
        records = read(args.results, lambda text: print(f"Warning: {text}", file=sys.stderr))
        save(args.output, readme_chart(records))
    except InputError as error:
        parser.exit(2, f"Error: {error}\n")


if __name__ == "__main__":
    main()
