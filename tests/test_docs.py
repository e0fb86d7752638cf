"""The manual's commands parse, and its links lead somewhere."""

import itertools
import re
import shlex
from pathlib import Path

import pytest
import typer

from tritonize.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_START = re.compile(r"(?:^|&& |\| |-- )(?:\w+=\S+ +)*tritonize +(?=[a-z])")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands_in(text):
    """Each command's words, and whether it is whole. One inside a sentence need not be."""
    text = text.replace("\\\n", " ")
    prose = _FENCED.sub("", text)
    lines = re.findall(r"^ {4}(.*)", prose, re.MULTILINE)
    for language, block in _FENCED.findall(text):
        lines += block.splitlines() if language in ("", "sh", "console") else []
    quoted = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]
    for whole, some in ((True, lines), (False, quoted)):
        for line in (line.strip().removeprefix("$ ") for line in some):
            for start in _START.finditer(line):
                optional = re.sub(r"\[(-[^\]]*)\]", r"\1", line[start.end() :])
                words = shlex.split(optional, comments=True)
                yield list(itertools.takewhile(lambda x: x not in ("&&", "|", ">"), words)), whole


def faults_in_commands(text):
    for (name, *args), whole in commands_in(text):
        try:
            COMMANDS[name].make_context(name, list(args))
        except typer.Exit:  # --help
            pass
        except Exception as error:
            if whole or type(error).__name__ != "MissingParameter":
                yield f"tritonize {shlex.join([name, *args])}: {error!r}"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", _FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`]+`", "code", _FENCED.sub("", page.read_text()))
    for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield link


@every_page
def test_commands_parse(page):
    assert list(faults_in_commands(page.read_text())) == []


@every_page
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_every_command_is_shown():
    shown = {words[0] for page in PAGES for words, whole in commands_in(page.read_text()) if whole}
    assert shown == set(COMMANDS)


@pytest.mark.parametrize(
    "text",
    [
        "```sh\ntritonize optimise a.py\n```",
        "```console\n$ tritonize check a.py\n```",
        "```sh\nmake && tritonize port a.py \\\n  --targets sm_90\n```",
        "    tritonize suite -o out --budget soon",
        "Run `tritonize optimize\n--forward`.",
    ],
)
def test_a_bad_command_is_found(text):
    assert len(list(faults_in_commands(text))) == 1


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("## The `ops`\n[1](#the-ops) [2](a.md#ops) [`3`](b.md) [4](https://c.example)")
    assert list(broken_links(page)) == ["a.md#ops", "b.md"]
