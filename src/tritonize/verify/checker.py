"""The checker: three processes, and the checks that run on them. Importing it needs no torch."""

import contextlib
import shutil
import tempfile
import time
from typing import Any, Self

from tritonize.errors import InputError, TritonizeError
from tritonize.problem.spec import ProblemSpec
from tritonize.records.verdict import Failure, Verdict
from tritonize.targets import target_named
from tritonize.verify.examination import Examination
from tritonize.verify.hosting import Remote
from tritonize.verify.trial import Candidate, Options
from tritonize.worker import Worker


class Checker:
    """Checks candidates for one problem. It starts to prepare at once, in the background.

    The judge runs the reference and compares. The runner runs the candidate, and never sees an
    answer. Without a GPU the runner interprets, so a third process compiles for a real target.
    """

    def __init__(self, spec: ProblemSpec, gpu: bool, isolate: bool = True) -> None:
        self.spec, self.gpu, self.isolate = spec, gpu, isolate
        self._stack = contextlib.ExitStack()
        self._folder = tempfile.mkdtemp(prefix="tritonize-check-")
        self._stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._ahead: Remote | None = None
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        self._judge = self._remote("judge:Judge", self.isolate, {}, self.spec, self.gpu)
        if self.isolate:
            self._judge.submit("prepare")
        spec: ProblemSpec | None = self.spec
        if not self.isolate and not self.gpu:
            # The interpreter spoils a process for compiling, so it still gets one of its own.
            from tritonize.verify.portable import portable

            spec = portable(self.spec)
        apart = self.isolate or not self.gpu
        mode = {"TRITON_INTERPRET": "0" if self.gpu else "1"}
        self._runner = self._remote("runner:Runner", apart, mode, spec, self.gpu, self._folder)
        if not self.gpu:
            self._ahead = self._remote("ahead:Ahead", True, {"TRITON_INTERPRET": "0"}, spec)

    def _remote(self, kind: str, isolate: bool, env: dict[str, str], *args: Any) -> Remote:
        # Small tensors gain nothing from threads, and idle ones spin on cores that others need.
        threads = {"OMP_NUM_THREADS": "4" if self.gpu else "1", "OPENBLAS_NUM_THREADS": "1"}
        worker = Worker(env | threads if isolate else {}, isolate)
        self._stack.callback(worker.close)
        remote = Remote(worker, f"tritonize.verify.{kind}", *args)
        self._stack.callback(remote.close)
        return remote

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self.gpu and kind is None and self._runner.built.done():
            with contextlib.suppress(TritonizeError, TimeoutError):
                self._runner.submit("close").result(1)
        self.close()

    def close(self) -> None:
        self._stack.close()

    def check(self, candidate: Candidate, **keywords: Any) -> Verdict:
        """Is the candidate right? The keywords are the fields of `Options`.

        Raises InputError if the reference does not run, or the candidate's file cannot be read.
        """
        options, start = Options(**keywords), time.monotonic()
        target_named(options.target)
        if any(not (value is None or value >= 0) for value in (options.rtol, options.atol)):
            raise InputError("A tolerance cannot be negative. Leave it out to have it derived.")
        if not self.gpu and (options.require_gpu or options.sanitize):
            need = "compute-sanitizer needs one" if options.sanitize else "one was required"
            failure = Failure(check="no-gpu", detail=f"There is no CUDA GPU here, and {need}.")
            return Verdict(verdict="unverifiable", failures=[failure])
        for remote in (self._judge, self._runner, self._ahead):
            if remote is not None:
                remote.built.result()
                remote.revive()  # The last candidate may have ended the process.
        verdict = Examination(self._judge, self._runner, self._ahead, candidate, options).verdict()
        verdict.method.seconds = time.monotonic() - start
        return verdict
