"""The workers in which foreign files are checked, timed and examined. It needs no torch.

A process that has checked or timed one file never gets another, so no file can leave anything
behind for the next. What is slow to make stays: the judge with its answers, and a referee with
the compiled baselines, which meets foreign code only in the final run.
"""

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tritonize.doctor.source.driver import Doctor
from tritonize.errors import InputError, TritonizeError
from tritonize.llm.feedback import without_paths
from tritonize.measure.bench import checked_fields
from tritonize.measure.options import BenchOptions
from tritonize.measure.referee import Alone, Referee
from tritonize.port.driver import Porter
from tritonize.problem.errors import shown
from tritonize.problem.spec import CandidateSpec, ProblemSpec
from tritonize.records.diagnosis import Finding
from tritonize.records.measurement import Measurement
from tritonize.records.optimization import TargetFit
from tritonize.records.timing import TRITON
from tritonize.records.verdict import Failure, Verdict
from tritonize.search.fitting import first_line, judged, unknown
from tritonize.targets import TARGETS
from tritonize.verify.checker import Checker
from tritonize.worker import WorkerError
from tritonize.worker.futures import in_thread
from tritonize.worker.sandbox import sandboxed

_TALLY = "tritonize.search.briefing:left_to_pytorch"
_ROUND_SECONDS = 0.8
_DOCTOR_SECONDS = 60.0
_PORT_SECONDS = 20.0


@dataclass(frozen=True)
class Setting:
    """What `optimize` was given."""

    spec: ProblemSpec
    target: str
    seed: int
    options: BenchOptions
    keeps_records: bool
    """Whether the contest leaves records whatever the verdict."""
    progress: Callable[[str], None]
    alone: Alone
    env: Mapping[str, str]


class Arena(contextlib.ExitStack):
    def __init__(self, setting: Setting, gpu: bool) -> None:
        super().__init__()
        self.setting, self.gpu, path = setting, gpu, setting.spec.path
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tritonize-")))
        self.sandbox = sandboxed(readable=[path.parent] if path else [])
        self._env = {**setting.env, **self.sandbox.env}
        self._checker: Checker | None = None
        self._used = False
        self._spare: Referee | None = None
        self._final: Referee | None = None
        self._doctor: Doctor | None = None
        self._porter: Porter | None = None
        self.callback(self._dismiss_checker)
        self._names = {str(path): "reference.py", shown(path): "reference.py"} if path else {}

    def prepare(self, final: bool = False) -> Checker:
        """Start, in the background, whatever the next file needs and is not running yet."""
        spec, options = self.setting.spec, self.setting.options
        if not self._checker:
            self._checker = Checker(spec, self.gpu, env=self._env)
        elif self._used:
            self._checker.renew()
        self._used = False
        if self.gpu:
            self._final = self._final or self._referee(options)
        if self.gpu and not final:
            seconds = min(options.seconds, _ROUND_SECONDS)
            quick = dataclasses.replace(options, compile=False, max_autotune=False, seconds=seconds)
            self._spare = self._spare or self._referee(quick)
            self._doctor = self._doctor or self.enter_context(Doctor(self._env))
        if final:
            self._porter = self._porter or self.enter_context(Porter(self._env))
        return self._checker

    def baselines(self, first: Callable[[], object]) -> list[Measurement]:
        """Eager and torch.compile, with the roofline. `first` gets the idle GPU before them."""
        self.prepare()
        assert self._final is not None
        self._settle()
        with self.setting.alone():
            first()
        return self._final.measure({}, {}, self.setting.alone)

    def check(self, source: str, name: str, seed: int) -> tuple[Verdict, dict[str, int]]:
        """The verdict, and if that is `correct`, the elements that PyTorch's ops handle."""
        checker = self._checker if self._checker and not self._used else self.prepare()
        checker.require_reference()  # From here on, bad input is the file's.
        file, self._used, timeout = self._stored(source, name), True, self.setting.options.timeout
        try:
            verdict = checker.check(file, seed=seed, target=self.setting.target, timeout=timeout)
        except InputError as error:
            verdict = Verdict(verdict="wrong", failures=[Failure(check="load", detail=str(error))])
        except WorkerError as error:  # The file's own crashes are in the verdict.
            failure = Failure(check="untested", detail=f"The checker itself failed: {error.cause}.")
            verdict = Verdict(verdict="unverifiable", failures=[failure])
        for failure in verdict.failures:
            failure.detail, failure.repro = self.told(failure.detail), ""  # Its file will be gone.
        for limit in verdict.limits:
            # The line will have moved in the file that is written.
            limit.detail = re.sub(r"^kernel\.py:\d+: ", "", self.told(limit.detail))
        if verdict.correct:
            with contextlib.suppress(TritonizeError):
                counted = checker.in_runner(_TALLY, self.setting.spec, file, timeout=timeout)
                return verdict, dict(counted)
        return verdict, {}

    def time(self, source: str, name: str, verdict: Verdict, final: bool) -> list[Measurement]:
        """One run beside eager; in the final one, beside the other baselines too."""
        if final:
            self._dismiss_checker()
            self._final = self._final or self._referee(self.setting.options)
        referee = self._final if final else self._spare
        assert referee is not None
        self._settle()
        self._final, self._spare = (None, self._spare) if final else (self._final, None)
        known = checked_fields(verdict, referee.options)
        fit = {TRITON: self._stored(source, name)} if verdict.correct and "gap" not in known else {}
        with referee:
            return referee.measure(fit, {TRITON: known}, self.setting.alone)

    def findings(self, source: str, name: str) -> list[Finding]:
        if not (doctor := self._doctor):
            return []
        spec = self._subject(source, name)
        try:
            diagnosis = in_thread(lambda: doctor.diagnose(spec, counters=False))
            return diagnosis.result(_DOCTOR_SECONDS).findings
        except TimeoutError:
            doctor.close()
            self._doctor = None
        except TritonizeError:
            pass  # The time alone is worth feeding back.
        return []

    def port(self, source: str, name: str) -> Callable[[], list[TargetFit]]:
        """Starts to compile for every target. Call the result before anything is timed."""
        porter, spec = self._porter, self._subject(source, name)
        assert porter is not None
        porting = in_thread(lambda: porter.port(spec, TARGETS, search=False))

        def fits() -> list[TargetFit]:
            try:
                return [judged(found, []) for found in porting.result(_PORT_SECONDS).targets]
            except TimeoutError:
                return unknown("it took too long; `tritonize port` will say what fits")
            except TritonizeError as error:
                return unknown(first_line(self.told(str(error))))
            finally:
                porter.close()
                self._porter = None

        return fits

    def told(self, text: str) -> str:
        return without_paths(text, self._names)

    def _referee(self, options: BenchOptions) -> Referee:
        return self.enter_context(Referee(self.setting.spec, options, True, self._env))

    def _dismiss_checker(self) -> None:
        checker, self._checker = self._checker, None
        if checker:
            checker.release()
            checker.close()

    def _settle(self) -> None:
        for busy in (self._checker, self._spare, self._final):
            if busy is not None:
                busy.settle()

    def _stored(self, source: str, name: str) -> CandidateSpec:
        """Anew for each use, and alone in its folder, which is searched for imports."""
        path = Path(tempfile.mkdtemp(dir=self._folder), "kernel.py")
        path.write_bytes(source.encode())
        self._names |= dict.fromkeys([str(path), shown(path)], path.name)
        return CandidateSpec(path, name)

    def _subject(self, source: str, name: str) -> ProblemSpec:
        path = self._stored(source, name).path
        return ProblemSpec(path, name, settings=self.setting.spec.settings)
