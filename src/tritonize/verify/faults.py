"""Tell apart the ways in which a candidate raises: a refusal, a compile error, a fault."""

import dis
import re

import torch

from tritonize.compat.triton_autotune import COMPILE_ERRORS, InterpreterError
from tritonize.errors import InputError
from tritonize.launches.interpreter import FalsePromise, OutOfBounds
from tritonize.problem.errors import is_user_file, shown, user_line
from tritonize.records.verdict import Check, Failure
from tritonize.verify.memory import ran_out
from tritonize.verify.trial import Raised, Run

_UNSUPPORTED = re.compile(r"NotImplementedError|not (yet )?supported in (the )?interpreter", re.I)
_NO_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|active drivers|_AskedDriver"
    r"|dummy base class|torch\._C' has no attribute '_cuda|from the 'CUDA' backend"
)
_ABOUT_GPU = re.compile(r"(?<!is_)cuda|\bgpu", re.I)
_LONGEST = 600


def classified(error: BaseException, file: str, launched: bool) -> Run:
    if isinstance(error, InputError) and error.__cause__ and "cannot take" not in str(error):
        error = error.__cause__  # The candidate's constructor raised.
    if isinstance(error, SystemExit):
        detail = f"The candidate called sys.exit({error.code!r})."
        return Run(failure=Failure(check="crash", detail=detail))
    if fault := _device_fault():
        check: Check = "out-of-bounds" if re.search("illegal|misaligned", fault) else "crash"
        detail = f"The candidate broke the CUDA context: {fault}."
        return Run(failure=Failure(check=check, detail=detail), fatal=True)
    if ran_out(error):
        return Run(skipped="The GPU has too little memory for the candidate")
    if isinstance(error, InterpreterError):
        text = _sentence(str(error))
        if isinstance(error.__cause__, OutOfBounds | FalsePromise):
            return Run(failure=Failure(check="out-of-bounds", detail=text))
        return Run(raised=Raised("unsupported" if _UNSUPPORTED.search(text) else "compile", text))
    if isinstance(error, COMPILE_ERRORS):
        while isinstance(error.__cause__, COMPILE_ERRORS):
            error = error.__cause__
        return Run(raised=Raised("compile", _sentence(f"{type(error).__name__}: {error}")))

    place = user_line(error)
    where = f"{shown(place[0])}:{place[1]}: " if place else ""
    message = str(error).strip() or (f"`{place[2]}`" if place else "")
    text = _sentence(f"{where}{type(error).__name__}: {message}")
    if not torch.cuda.is_available() and _NO_GPU.search(message):
        return Run(raised=Raised("unsupported", text))
    raiser, gpu = _raising_file(error), may_want_gpu(error)
    if raiser is None or not (raiser == file or is_user_file(raiser)):
        return Run(raised=Raised("exception", text, about_gpu=gpu))
    stated = raiser == file and isinstance(error, ValueError | TypeError) and not launched
    return Run(raised=Raised("refusal", text, stated, gpu))


def may_want_gpu(error: BaseException) -> bool:
    """Whether there is no GPU, and the error or the line that raised it speaks of one."""
    if torch.cuda.is_available():
        return False
    place = user_line(error)
    text = f"{error} {place[2] if place else ''}"
    return bool(_NO_GPU.search(text) or _ABOUT_GPU.search(text))


def is_deliberate(error: BaseException) -> bool:
    return _raising_file(error) is not None


def _raising_file(error: BaseException) -> str | None:
    """The file whose `raise` or `assert` this came from; None if an operation failed."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return None
    return last.tb_frame.f_code.co_filename


def _device_fault() -> str | None:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def _sentence(text: str) -> str:
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}"
    return text if text.endswith(".") else f"{text}."
