"""The CSV export."""

import csv

import pytest
from report.invented import CACHED, record, run

from tritonize.report.table import write_csv


def rows_of(records, folder):
    write_csv(folder / "table.csv", records)
    with (folder / "table.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_only_trusted_times_give_a_speedup(tmp_path):
    records = [*run(compiled=None), record("cheat", 1, flags=[CACHED])]
    _, compiled, triton, cheat = rows_of(records, tmp_path)
    assert (triton["device_us"], triton["speedup_eager"]) == ("100.0", "2.0")
    assert (triton["speedup_compile"], compiled["device_us"]) == ("", "")
    assert (cheat["trusted"], cheat["speedup_eager"]) == ("false", "")


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", " =1"])
def test_a_name_is_never_a_formula(tmp_path, name):
    [row] = rows_of([record(name, None, name, gap=name)], tmp_path)
    assert row["problem"] == row["contender"] == row["gap"] == f"'{name}"


def test_commas_quotes_and_lines_stay_in_their_cell(tmp_path):
    name = 'größe, "big"\nsecond line'
    assert [row["problem"] for row in rows_of([record(problem=name)], tmp_path)] == [name]
