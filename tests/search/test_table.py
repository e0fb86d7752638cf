"""Entries go into a file's table, and nothing else changes."""

import ast
from pathlib import Path

import pytest

from tritonize.compiler.emit.text import formatted
from tritonize.errors import InputError
from tritonize.records.stamp import provenance, stamped
from tritonize.search.table import TabledFile

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*_triton.py"))
LAUNCHER = "\ndef first_launch():\n    TUNED, LAUNCHES, size_class\n"
OLD, NEW = ("k", "Old", (4, False)), ("k", "Joe's GPU", (4, False))


def merged(data, entries, remark="Tuned."):
    return TabledFile(data, Path("k.py")).merged(entries, remark)


def only_grew(before, after):
    rest = iter(after)
    return all(byte in rest for byte in before)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_a_released_file_stays_ours_and_formatted(example, tmp_path):
    long = ("a_kernel_with_a_long_name", "NVIDIA GeForce RTX 4090", (16384, 8192, True))
    entries = {NEW: {"BLOCK": 8}, long: {"ROWS": 1, "BLOCK": 8192, "num_warps": 16}}
    path, before = tmp_path / "k.py", TabledFile(example.read_bytes(), example)
    path.write_bytes(before.merged(entries, "Tuned."))
    assert TabledFile(path.read_bytes(), path).entries == before.entries | entries
    assert provenance(path) == "ours"
    assert formatted(path.read_text()) == path.read_text()


@pytest.mark.parametrize("ending, mark", [("\r\n", ""), ("\n", "\ufeff"), ("\r", "\ufeff")])
@pytest.mark.parametrize("edit", ["", "# größer\n"])
def test_line_endings_a_mark_and_the_stamps_verdict_survive(tmp_path, ending, mark, edit):
    text = edit + stamped(f'"""é."""\nTUNED = {{}}{LAUNCHER}')
    path = tmp_path / "k.py"
    path.write_bytes(merged((mark + text.replace("\n", ending)).encode(), {NEW: {"A": 1}}))
    plain = merged(text.encode(), {NEW: {"A": 1}}).decode()
    assert path.read_bytes().decode() == mark + plain.replace("\n", ending)
    assert provenance(path) == ("edited" if edit else "ours")


@pytest.mark.parametrize(
    "table",
    [
        'TUNED = {("k", "Old", (4, False)): {"A": 1}}',
        'é = 1; TUNED: dict = {("k", "Old", (4, False)): {"A": 1,},}  # mine }',
        'TUNED = {\n  # é, (\n  ("k", "Old", (4, False)): ({"A": (1)  # a, b)\n  }  # c,\n  )\n}',
        'TUNED = {\n\t**{},\n\t("k", "Old", (4, False)): {\n\t\t"A": 1  # why\n\t}\n\t# end\n}',
        'TUNED = {("k", "Old", (4, False)): {}, ("k", "Old", (4, 0)): {\n"A": 1}}',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_any_layout_of_the_table_takes_entries(table, encoding):
    before = f"# coding: {encoding}\n{table}{LAUNCHER}".encode(encoding)
    entries = {OLD: {"A": 2, "B": 3}, NEW: {"A": 4}}
    after, names = merged(before, entries), {}
    exec(after, names)
    assert names["TUNED"] == entries
    assert only_grew(before.replace(b"1", b"2"), after.replace(b"1", b"2"))


def test_replacing_an_entry_changes_only_its_numbers():
    table = f'TUNED = {{\n  {OLD}: {{"A": 0x10,\n    "B": 8,  # tried 4\n}}}}{LAUNCHER}'
    after = merged(table.encode(), {OLD: {"A": 16, "B": 32}})
    assert after.decode() == table.replace('"B": 8', '"B": 32')


def test_the_docstring_stays_true_and_says_a_thing_once():
    said = "Checked in the interpreter; never\nrun on a GPU.\n\nNot timed, and not tuned.\n"
    remark = "Tuned " + "very " * 30 + "well."
    once = merged(f'"""{said}"""\nTUNED = {{}}{LAUNCHER}'.encode(), {NEW: {"A": 1}}, remark)
    assert " ".join(ast.get_docstring(ast.parse(once)).split()) == (
        f"Checked in the interpreter; never checked on a GPU. Not timed beside PyTorch. {remark}"
    )
    assert merged(once, {NEW: {"A": 1}}, remark) == once


@pytest.mark.parametrize(
    "data, message",
    [
        (b"TUNED = {}\n", "tritonize did not write it"),
        (b"", "tritonize did not write it"),
        (f"TUNED = load(){LAUNCHER}".encode(), "no longer written as"),
        (b"TUNED = {\n", "k.py:1: .*SyntaxError"),
        (b"x = 1\0", "null bytes"),
        ("TUNED = {}".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_what_cannot_take_entries_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        TabledFile(data, Path("k.py"))
