import random

import pytest

from tritonize.doctor.readers.numbers import (
    AmbiguousNumberError,
    base_unit,
    decimal_mark,
    parse_number,
)
from tritonize.doctor.readers.tables import find_tables


def test_numbers_survive_every_locale():
    rng = random.Random(0)
    for _ in range(2000):
        group, mark = rng.choice([",.", ".,", "\u202f,", " ,", "'.", ("", "."), ("", ",")])
        digits = rng.randrange(7)
        value = round(rng.uniform(-1, 1) * 10 ** rng.randrange(12), digits)
        text = f"{value:_.{digits}f}".replace(".", mark).replace("_", group)
        assert parse_number(text, mark) == value, text


@pytest.mark.parametrize("text", ["", "n/a", "nan", "(32, 4, 1)", "1.2.3", ".", "1e999", "1,2.3,4"])
def test_what_is_no_number(text):
    assert parse_number(text, ".") is None


def test_an_ambiguous_number_is_named_unless_it_is_a_count():
    assert decimal_mark(["1.234", "7"]) is None
    assert decimal_mark(["1.234", "7,5", "1.000.000"]) == ","
    assert parse_number("1.234", whole=True) == 1234
    with pytest.raises(AmbiguousNumberError, match=r"'1\.234'"):
        parse_number("1.234")


@pytest.mark.parametrize(
    ("unit", "factor", "base"),
    [
        ("usecond", 1e-6, "s"),
        ("Kbyte/block", 1e3, "byte/block"),
        ("MiB", 2**20, "byte"),
        ("cycle/nsecond", 1e9, "cycle/s"),
        ("%", 1, "%"),
    ],
)
def test_units(unit, factor, base):
    assert base_unit(unit) == (pytest.approx(factor), base)


def test_tables_are_found_among_other_output():
    text = 'a "stray quote\nName;Time\n"x;y";1\n\nName\tTime\nz\t2\n'
    first, second = find_tables(text, "time", lambda cells: "Name" in cells)
    assert list(first.rows()) == [(3, ["x;y", "1"])]
    assert (second.column("Duration", "TIME"), list(second.rows())) == (1, [(6, ["z", "2"])])
