"""Without a GPU, compile the launches of the example's real size for one, in a third process."""

import re
from collections import defaultdict

from tritonize.compat.triton_autotune import configured
from tritonize.compat.triton_jit import intercepted
from tritonize.errors import InputError
from tritonize.launches.compile import Compiled, compile_launches
from tritonize.launches.record import Launch, record_launches
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec
from tritonize.records.verdict import Failure
from tritonize.targets import target_named
from tritonize.verify import calls
from tritonize.verify.absent import stand_in_gpu
from tritonize.verify.candidates import Loaded
from tritonize.verify.faults import classified
from tritonize.verify.trial import Candidate, Options, Recipe, Ruling

_NEEDS_DATA = re.compile(r"\bmeta\b|data.dependent|fake|storage|data.?p(oin)?te?r", re.I)


def launches_of(loaded: Loaded, recipe: Recipe, device: str) -> tuple[list[Launch], set[str]]:
    """The launches of a trial, none of which runs, and the names of the autotuned kernels."""
    call = loaded.instead_of(calls.build(loaded.problem, recipe, device), recipe, device)
    call, wanted = calls.differentiable(call, recipe.trial)
    tuned: set[str] = set()

    def make(others: str) -> None:
        with (
            configured(recipe.trial.config) as tuners,
            stand_in_gpu(),
            loaded.problem.running(others),
        ):
            result = call.function(*call.args)
            if wanted:
                calls.backward(result, wanted, recipe, loaded.problem.settings.backward)
        tuned.update(tuners.configs)

    try:
        return record_launches(lambda: make(device)), tuned
    except RuntimeError:
        # It may read a small tensor of its own, such as a seed, which must then be real.
        return record_launches(lambda: make("cpu")), tuned


def _size_is_why(error: Exception, loaded: Loaded, small: Recipe | None) -> bool:
    """Whether the candidate raised for the example's size, and not for the lack of values."""
    if small is None or _NEEDS_DATA.search(str(error)):
        return False
    try:
        launches_of(loaded, small, "meta")
    except Exception:
        return False
    return True


class Ahead:
    def __init__(self, spec: ProblemSpec) -> None:
        self.problem = load_problem(spec)

    def compile(
        self, candidate: Candidate, real: Recipe, small: Recipe | None, options: Options
    ) -> Ruling:
        """`small` stands in for a candidate that cannot run on meta tensors."""
        target, note = target_named(options.target), ""
        try:
            with intercepted(lambda *_: None, run=False):
                loaded = Loaded(candidate, self.problem)
        except InputError:  # The runner has imported it, with launches that ran.
            note = "The candidate needs its kernels' results to import, so nothing was compiled."
            return Ruling(compared=False, note=note)
        if loaded.has_entries_for(target.name):
            loaded.assume_gpu((target.name,))
        try:
            launches, tuned = launches_of(loaded, real, "meta")
        except Exception as error:
            raised = classified(error, loaded.file, launched=False).raised
            if (
                raised
                and raised.kind != "unsupported"
                and ((options.own and raised.stated) or _size_is_why(error, loaded, small))
            ):
                failure = Failure(check=raised.kind, detail=raised.detail, trial=real.description)
                return Ruling(failure, compared=False)
            note = "The candidate needs real values to choose its launches, so "
            try:
                assert small is not None
                launches, tuned = launches_of(loaded, small, "cpu")
            except Exception:
                return Ruling(compared=False, note=f"{note}nothing was compiled.")
            note, real = f"{note}they were compiled at a small size.", small

        by_kernel: dict[str, list[Compiled]] = defaultdict(list)
        for compiled in compile_launches(launches, target):
            by_kernel[compiled.name].append(compiled)
        for name, variants in by_kernel.items():
            bad = [variant for variant in variants if not variant.fits]
            # The autotuner passes over a configuration that is too large, but over no other error.
            if name in tuned and len(bad) < len(variants):
                bad = [v for v in bad if v.error and "CompileTimeAssertion" not in v.error]
            if bad:
                why = (
                    f"does not compile for {target.name}: {bad[0].error}"
                    if bad[0].error
                    else bad[0].misfits[0]
                )
                failure = Failure(check="compile", detail=f"{name} {why}.", trial=real.description)
                return Ruling(failure, compared=False)
        return Ruling(compared=bool(launches), note=note)
