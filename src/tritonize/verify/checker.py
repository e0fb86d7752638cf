"""The checker: three processes, and the checks that run on them. Importing it needs no torch."""

import contextlib
import re
import shutil
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError, Future
from typing import Any, Self

from tritonize.compat.torch_imports import FOR_META_TENSORS
from tritonize.errors import InputError, TritonizeError
from tritonize.problem.spec import CandidateSpec, ProblemSpec
from tritonize.records.stamp import provenance
from tritonize.records.verdict import Failure, Verdict
from tritonize.targets import target_named
from tritonize.verify.examination import Examination
from tritonize.verify.sanitizer import find_sanitizer
from tritonize.verify.trial import Candidate, LiveCandidate, Options
from tritonize.worker import Limits, Worker, WorkerError
from tritonize.worker.futures import in_thread
from tritonize.worker.gpu import gpu_is_likely
from tritonize.worker.limits import machine_memory
from tritonize.worker.remote import Remote
from tritonize.worker.sandbox import also_writing, unconfined

_MOST_OUTPUT = 16 << 20


class Checker:
    """Checks candidates for one problem. It starts to prepare at once, in the background.

    The judge runs the reference and compares. The runner runs the candidate, and never sees an
    answer. Without a GPU the runner interprets, so a third process compiles for a real target.

    Given the `env` of a sandbox, all but the judge are confined, and it distrusts the runner.
    """

    def __init__(
        self,
        spec: ProblemSpec,
        gpu: bool,
        isolate: bool = True,
        here: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """`here` interprets in this process too, for a candidate that cannot leave it."""
        self.gpu, self.isolate, self._here, env = gpu, isolate, here, dict(env or {})
        self._foreseen: Future[None] | None = None
        self._confined = isolate and unconfined(env) != env
        with contextlib.ExitStack() as self._stack:
            self._folder = tempfile.mkdtemp(prefix="tritonize-check-")
            self._stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            compiling, interpreting = (env | {"TRITON_INTERPRET": flag} for flag in "01")
            running = also_writing(compiling if gpu else interpreting, self._folder)
            self._judge = self._remote("judge:Judge", isolate, unconfined(env))
            # The interpreter spoils a process for compiling, so it always gets one of its own.
            self._runner = self._remote("runner:Runner", isolate or not (gpu or here), running)
            self._ahead = None if gpu or here else self._remote("ahead:Ahead", True, compiling)
            self.found_gpu = self._judge.worker.submit("torch.cuda:is_available")
            self.turn_to(spec)
            self._stack = self._stack.pop_all()

    def _remote(self, kind: str, isolate: bool, env: dict[str, str]) -> Remote:
        # Small tensors gain nothing from threads, and idle ones spin on cores that others need.
        threads = {"OMP_NUM_THREADS": "4" if self.gpu else "1", "OPENBLAS_NUM_THREADS": "1"}
        threads["OMP_WAIT_POLICY"] = "PASSIVE"
        remote = Remote(
            Worker(env | threads if isolate else {}, isolate),
            f"tritonize.verify.{kind}",
            FOR_META_TENSORS if self.gpu else (),
        )
        self._stack.callback(remote.close)
        return remote

    def turn_to(self, spec: ProblemSpec) -> None:
        """Go on to another problem in the same processes, which saves their start."""
        self.spec = spec
        self._judge.build(spec, self.gpu, self._folder if self._confined else None)
        if self.isolate:
            self._judge.submit("prepare")
        elif not (self.gpu or self._here):
            from tritonize.verify.portable import portable  # It needs torch, as isolate=False does.

            spec = portable(spec)
        self._runner.build(spec, self.gpu, self._folder)
        if self._ahead:
            self._ahead.build(spec)

    def renew(self) -> None:
        """Replace the processes that ran a candidate. The judge stays, with its answers."""

        def anew(old: Remote, kind: str, *args: Any) -> Remote:
            old.close()
            new = self._remote(kind, True, old.worker.env)
            new.build(self.spec, *args)
            return new

        self.release()
        self._runner = anew(self._runner, "runner:Runner", self.gpu, self._folder)
        self._ahead = self._ahead and anew(self._ahead, "ahead:Ahead")

    def require_reference(self) -> None:
        """Raise now what no candidate could be blamed for. Call it before any has run."""
        for remote in filter(None, (self._judge, self._runner, self._ahead)):
            remote.built.result()

    def in_runner(self, function: str, *args: Any, timeout: float) -> Any:
        """Call "module:function" in the process that runs candidates."""
        return self._runner.worker.call(function, *args, timeout=timeout)

    def settle(self) -> None:
        """Wait until the processes are idle, or only compile what was foreseen."""
        self._runner.built.exception()
        runner = None if self._foreseen else self._runner
        for remote in filter(None, (self._judge, runner, self._ahead)):
            remote.worker.submit("builtins:int").exception()

    def foresee(self, file: CandidateSpec, seed: int) -> None:
        """Compile in the background for a check of our own file, whose table may still change."""
        options = Options(own=True, seed=seed)
        # Queued here and now, so that `settle` waits for both.
        self._judge.submit("begin", options)
        recipes = self._judge.submit("likely_recipes")

        def compile_all() -> None:
            with contextlib.suppress(Exception, CancelledError):  # The check will meet it again.
                self._runner.call("precompile", file, recipes.result(), timeout=options.timeout)

        self._foreseen = in_thread(compile_all)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.release()
        self.close()

    def release(self) -> None:
        """A runner that shared GPU memory has files to remove. It may be closed, or hang."""
        if self.gpu and self._runner.built.done():
            with contextlib.suppress(RuntimeError, TritonizeError, TimeoutError):
                self._runner.submit("close").result(1)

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
        if not (options.timeout > 0 and (options.memory is None or options.memory > 0)):
            raise InputError("The limits on time and memory must be above zero.")
        if not self.gpu and (options.require_gpu or options.sanitize):
            need = "compute-sanitizer needs one" if options.sanitize else "one was required"
            failure = Failure(check="no-gpu", detail=f"There is no CUDA GPU here, and {need}.")
            return Verdict(verdict="unverifiable", failures=[failure])
        if options.sanitize:
            find_sanitizer()
        memory = int(options.memory * 2**30) if options.memory else machine_memory() * 3 // 4
        for foreign in filter(None, (self._runner, self._ahead)):
            foreign.worker.limits = Limits(memory, _MOST_OUTPUT)
        try:
            verdict = self._examined(candidate, options)
        except WorkerError as error:
            # A candidate's death is a verdict, so this is the judge's. Some of PyTorch's CPU
            # kernels divide by a size or read a last element, so that an empty input is fatal.
            if error.kind != "crash" or not re.search(r"signal (8|11)\b", error.cause):
                raise
            self._judge.revive()
            self._judge.call("avoid_empty_inputs")
            verdict = self._examined(candidate, options)
        verdict.method.seconds = time.monotonic() - start
        return verdict

    def _examined(self, candidate: Candidate, options: Options) -> Verdict:
        if self._foreseen:
            self._foreseen.result()
            self._foreseen = None
        for remote in filter(None, (self._judge, self._runner, self._ahead)):
            remote.revive()  # The last candidate may have ended the process.
        return Examination(self._judge, self._runner, self._ahead, candidate, options).verdict()


def check_once(
    spec: ProblemSpec, candidate: Candidate, isolate: bool = True, **options: Any
) -> Verdict:
    """One check in processes of its own, on the GPU if there is one that PyTorch can use."""
    Options(**options)  # A misspelt option should not cost the start of the workers.
    if isinstance(candidate, CandidateSpec):
        with contextlib.suppress(OSError):  # The runner says why it cannot be read.
            options.setdefault("own", provenance(candidate.path) == "ours")
    if gpu_is_likely():
        with Checker(spec, True, isolate) as checker:
            if checker.found_gpu.result():
                return checker.check(candidate, **options)
    here = isinstance(candidate, LiveCandidate) and candidate.target is not None
    if here:
        from tritonize.compat.triton_jit import interpreting

        if not interpreting():
            raise InputError(
                "The candidate cannot be pickled and there is no GPU, so it must be interpreted "
                "in this process. Set TRITON_INTERPRET=1 before Triton is first imported."
            )
    with Checker(spec, False, isolate, here) as checker:
        return checker.check(candidate, **options)
