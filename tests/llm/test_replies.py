import textwrap
import time

import pytest

from tritonize.llm.model import Reply
from tritonize.llm.replies import NoCodeError, code_in

IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n"
KERNEL = "@triton.jit\ndef kernel(x_ptr):\n    tl.store(x_ptr, 1)\n"
LAUNCHER = "def add(x):\n    kernel[(1,)](x)\n    return torch.clone(x)\n"
FILE = "\n\n".join([IMPORTS, KERNEL, LAUNCHER])
DRAFT = FILE.replace("x_ptr, 1", "x_ptr, 0")
USAGE = "from solution import add, kernel\nprint(add(torch.ones(3)))\n"


def fenced(text, language="python", fence="```"):
    return f"{fence}{language}\n{text}{fence}\n"


FOUND = {
    "plain": f"Here it is.\n\n{fenced(FILE)}\nIt reads x once.",
    "no language": fenced(FILE, ""),
    "other labels": fenced(FILE, " Python3 title='add.py'"),
    "tildes": fenced(FILE, "py", "~~~"),
    "windows": "\ufeff" + fenced(FILE).replace("\n", "\r\n"),
    "shell and usage": fenced("pip install x\nadd=1\n", "bash") + fenced(FILE) + fenced(USAGE),
    "output": fenced("tensor([2.])\n", "") + fenced(FILE) + fenced("add = 3 us\n", "text"),
    "draft": f"{fenced(DRAFT)}No, rather:\n{fenced(FILE)}",
    "reference quoted": fenced(FILE) + fenced("def add(x):\n    return x + 1\n"),
    "in pieces": "Then:\n".join(map(fenced, [IMPORTS, KERNEL, LAUNCHER, USAGE])),
    "thinking": f"<think>\n{fenced(DRAFT)}```\n</think>\n{fenced(FILE)}",
    "thinking afterwards": f"{fenced(FILE)}<thinking>{fenced(DRAFT)}</thinking>",
    "thinking opened by the template": f"So\n```python\n{DRAFT}</think>\n\n{FILE}",
    "in a list": "1. The file:\n" + textwrap.indent(fenced(FILE), "   "),
    "nested": fenced(f"Text\n{fenced(FILE)}", "markdown", "````"),
    "nested alike": fenced(f"Text\n{fenced(FILE)}", "markdown"),
    "unclosed": f"```python\n{FILE}",
    "unclosed before prose": f"```python\n{FILE}\nThis reads x once, and that's all.",
    "unclosed before another": f"```python\n{FILE}\n{fenced(USAGE)}",
    "fences inside lines": f"Here: ```python\n{FILE.rstrip()}```",
    "bare": FILE,
    "bare between sentences": f"Here's the file:\n\n{FILE}\nIt reads x once.",
    "bare beside a shell block": f"{FILE}\nRun it with:\n{fenced('python add.py' + chr(10), 'sh')}",
}


@pytest.mark.parametrize("case", FOUND)
def test_the_file_is_found(case):
    assert code_in(Reply(FOUND[case]), "add") == FILE


@pytest.mark.parametrize(
    "file",
    [
        f'"""Use:\n\n{fenced(USAGE)}"""\n{FILE}',
        f'TAGS = "<think>", "</think>"\nPATTERN = "\\d"\n{FILE}',
        FILE.replace("(x):", "(x:"),  # the checker tells of a syntax error
        f"{IMPORTS}{KERNEL}add = Function.apply\n",
        "def add(x):\n    return x + 1\n",
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_file_comes_through_unchanged(file):
    assert code_in(Reply(fenced(file)), "add") == file


def test_a_mended_launcher_gets_the_kernel_from_before():
    mended = LAUNCHER.replace("(1,)", "(2,)")
    assert code_in(Reply(fenced(FILE) + fenced(mended)), "add") == f"{FILE}\n\n{mended}"


def test_a_cut_after_the_file_loses_nothing():
    assert code_in(Reply(f"{fenced(FILE)}Or:\n```python\n{DRAFT}", "cut"), "add") == FILE


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Reply("I would add one to each element, using `add`."), "holds no code"),
        (Reply(fenced("pip install triton\n", "bash")), "holds no code"),
        (Reply(" \n"), "is empty"),
        (Reply(f"<think>{fenced(FILE)}</think>"), "is empty"),
        (Reply(fenced(FILE.replace("add", "plus"))), "defines `kernel`, `plus`, but not `add`"),
        (Reply(f"```python\n{FILE}", "cut"), "cut at the token limit"),
        (Reply(FILE, "cut"), "cut at the token limit"),
        (Reply(f"<think>\n{fenced(FILE)}", "cut"), "cut at the token limit"),
        (Reply(fenced(FILE), "refused"), "refused"),
    ],
)
def test_no_file_is_explained(reply, message):
    with pytest.raises(NoCodeError, match=message) as caught:
        code_in(reply, "add")
    assert "defines `add`" in str(caught.value)


@pytest.mark.parametrize("piece", ["```\n", "```python\n(\n", "`", " ", "(", "<think>\n", "a = \0"])
def test_a_model_that_repeats_itself_costs_little(piece):
    start = time.process_time()
    with pytest.raises(NoCodeError):
        code_in(Reply(piece * 30_000), "add")
    assert time.process_time() - start < 2
