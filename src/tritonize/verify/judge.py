"""The reference's process: lay out the trials, and rule on what the candidate did."""

import contextlib
import functools
import itertools
from dataclasses import replace

import torch

from tritonize.problem.load import Problem
from tritonize.problem.spec import ProblemSpec
from tritonize.problem.tensors import tensors_in
from tritonize.records.verdict import Failure
from tritonize.verify import (
    calls,
    comparison,
    consistency,
    memory,
    plan,
    sampling,
    slices,
    transfer,
)
from tritonize.verify.calls import Observation
from tritonize.verify.oracle import Oracle
from tritonize.verify.reference import LARGE, LARGEST_WITHOUT_GPU, Reference
from tritonize.verify.repro import repro_script
from tritonize.verify.tolerance import Rule, score
from tritonize.verify.trial import (
    FEW_DRAWS,
    GIVEN,
    NAN,
    NONFINITE,
    Candidate,
    Options,
    Plan,
    Recipe,
    Ruling,
    Trial,
)
from tritonize.verify.trivial import TrivialAnswers
from tritonize.worker.distrust import RefusedError


class Judge:
    def __init__(self, spec: ProblemSpec, gpu: bool, sandbox_folder: str | None = None) -> None:
        """`sandbox_folder` is where a confined runner leaves its large results."""
        self._sandbox_folder = sandbox_folder
        self.gpu, self._reference = gpu, Reference(spec, gpu)
        self.space, self._plan = self._reference.space, self._reference.plan
        self._tries_empty = True
        self.begin(Options())

    @property
    def problem(self) -> Problem:
        return self._reference.problem

    @problem.setter
    def problem(self, problem: Problem) -> None:
        """A replay puts the same problem here with other inputs."""
        self._reference.problem = problem

    def plan(self) -> Plan:
        return self._plan

    def avoid_empty_inputs(self) -> None:
        note = "No input was empty, since the reference ended its process on one."
        self._tries_empty, self._plan = False, replace(self._plan, notes=(*self._plan.notes, note))

    def device_name(self) -> str:
        return torch.cuda.get_device_name() if self.gpu else "interpreter"

    def begin(self, options: Options) -> None:
        self.options, self._trivial = options, TrivialAnswers()

    def prepare(self) -> None:
        """Work out the answers that a check is likely to need, while there is no candidate yet."""
        first = self.recipe(self.starts()[0])
        if first and first.elements <= plan.LONG_ELEMENTS and not self._reference.random:
            for recipe in [first, *self.recipes(first.trial)]:
                if oracle := self._reference.oracle(recipe):
                    oracle.evidence()
        if self.gpu and first and first.elements <= plan.LONG_ELEMENTS:
            # Loads the GPU's kernels. At a small size, since something else may be timing there.
            with contextlib.suppress(Exception):
                oracle = Oracle(self.problem, replace(first, large=True), "cuda")
                for evidence in oracle.evidence(1).values():
                    score(evidence.native, evidence, Rule(True, True))

    def recipe(self, trial: Trial) -> Recipe | None:
        """None if the reference does not take this input, or it is too large to interpret."""
        if 0 in trial.sizes and not self._tries_empty:
            return None
        if self._reference.random_in(trial) and not trial.gradients:
            trial = replace(trial, draws=max(trial.draws, FEW_DRAWS))
        recipe = self.space.recipe(trial)
        if trial.after:
            both = zip(self.space.symbols, trial.sizes, trial.after, strict=True)
            sizes = tuple(
                n if any(s.in_constructor for s, *_ in y.slots) else m for y, n, m in both
            )
            earlier = self.space.recipe(replace(trial, sizes=sizes, after=None))
            oracle = self._reference.oracle(earlier)
            if oracle is None or oracle.mutated or sizes == trial.sizes:
                return None
            recipe = replace(recipe, earlier=earlier)
        if recipe.elements > LARGE and self.gpu:
            valid = trial.values in GIVEN or self.space.measure(trial.sizes)
            return replace(recipe, large=True) if valid else None
        taken = recipe.elements <= LARGEST_WITHOUT_GPU and self._reference.oracle(recipe)
        return recipe if taken else None

    def recipes(self, first: Trial, gradients: bool = False) -> list[Recipe]:
        exact, random = self.options.exact_shapes, bool(self._reference.random_in(first))
        if gradients:
            trials = [] if random else plan.gradient_trials(self.space, first, exact)
        else:
            trials = plan.trials(self.space, first, random, exact)
        trials = [t for t in trials if not (self.options.finite and t.values in NONFINITE)]
        trials = [t for t in trials if not (t.setting and (self.options.own or exact))]
        return [recipe for trial in trials if (recipe := self.recipe(trial))]

    def starts(self) -> list[Trial]:
        """The trials to offer a candidate first, until it takes one."""
        sizes = [self._plan.example] if self.options.exact_shapes else self._plan.starts
        return [Trial(x, self._plan.values, seed=self.options.seed, config=None) for x in sizes]

    def likely_recipes(self) -> list[Recipe]:
        """Those of a candidate that takes the first sizes that it is offered."""
        usual = self.recipe(self.starts()[0])
        if usual is None:
            return []
        chief = [*self.real_size(), usual]
        training = [x.with_gradients() for x in chief if self._plan.backward]
        return [*chief, *self.recipes(usual.trial), *training]

    def example(self) -> Recipe:
        """The user's own inputs, whatever their size."""
        trial = Trial(self.space.example, "example", seed=self.options.seed, config=None)
        return self.space.recipe(trial)

    def real_size(self) -> list[Recipe]:
        """The example; and on a GPU, odd sizes near it."""
        trials = [self.example().trial]
        near = plan.near_example(self.space)
        if self.gpu and self._plan.values not in GIVEN and not self.options.exact_shapes:
            trials += [Trial(near, self._plan.values, seed=self.options.seed)] * (
                near != self.space.example
            )
        if not self.gpu and (
            self.problem.make_inputs or self.example().elements > plan.LONG_ELEMENTS
        ):
            return []
        return [recipe for trial in trials if (recipe := self.recipe(trial))]

    def huge(self) -> list[Recipe]:
        """Sizes past 2^31 elements: the example's if they are, else one size at a time grown."""
        if self._plan.values in GIVEN:
            return []
        return [
            self.space.recipe(Trial(sizes, "zeros"))
            for sizes in plan.past_32_bits(self.space, self.options.exact_shapes)
        ]

    def rule(self, recipe: Recipe, observation: bytes, counts: bool = True) -> Ruling:
        """`counts` is off for runs that are no evidence for the candidate, as when shrinking."""
        seen: Observation | None
        try:
            if self._sandbox_folder:
                seen = transfer.unpacked_warily(observation, self._sandbox_folder)
            else:
                seen = transfer.unpacked(observation)
            return (
                Ruling(compared=False, resend=True)
                if seen is None
                else self._rule(recipe, seen, counts)
            )
        except RefusedError as error:
            detail = f"The candidate's result was refused, since {error}."
            return Ruling(Failure(check="crash", detail=detail))
        except Exception as error:
            if not memory.ran_out(error):
                raise
            return Ruling(
                compared=False,
                note=f"The GPU has too little memory to compare {recipe.description}.",
            )
        finally:
            seen = None
            if recipe.large:
                memory.give_back()

    def decidable(self, recipe: Recipe) -> dict[str, bool]:
        """See `consistency`."""
        device = "cuda" if recipe.large else self.space.device
        call = calls.build(self.problem, recipe, device)
        return consistency.decidable(self.problem, call, recipe.trial, device)

    def trivial_answer(self) -> str | None:
        return self._trivial.survivor

    def repro(self, recipe: Recipe, candidate: Candidate, failure: Failure) -> str:
        return repro_script(self.problem, candidate, recipe, failure, self.options, self.gpu)

    def _rule(self, recipe: Recipe, seen: Observation, counts: bool) -> Ruling:
        oracle = self._reference.oracle(recipe)
        if oracle is None:
            return Ruling(compared=False)
        if failure := comparison.mismatch(seen, oracle) or self._sampled(seen, oracle):
            return Ruling(failure)
        rule, floors = self._tolerance(oracle), functools.partial(self._floors, oracle)
        with contextlib.suppress(torch.OutOfMemoryError):
            if recipe.large and (ruling := self._in_little_memory(seen, oracle, rule)):
                return ruling
            if not recipe.large or memory.may_take(self._float64_bytes(oracle)):
                return self._in_float64(seen, oracle, rule, floors, counts)
        oracle.forget()
        memory.give_back(sum(x.nbytes for x in oracle.native.values.values()))
        random = self._reference.random_in(recipe.trial)
        seen.values = {name: x for name, x in seen.values.items() if name not in random}
        note = "Float64 does not fit at the example's size, so that was compared more coarsely."
        return Ruling(comparison.coarsely(seen, oracle, rule), note=note)

    def _in_float64(
        self, seen: Observation, oracle: Oracle, rule: Rule, floors: comparison.Floors, counts: bool
    ) -> Ruling:
        random = self._reference.random_in(oracle.recipe.trial)
        failure, worst = comparison.compared(seen, oracle, rule, floors, random)
        if failure and self.gpu and oracle.allow_for_the_gpu():
            failure, worst = comparison.compared(seen, oracle, rule, floors, random)
        if counts and not (failure or random or oracle.recipe.trial.gradients):
            self._trivial.try_on(
                oracle,
                lambda values: comparison.settled(values, oracle, rule, floors)[1].value <= 1,
            )
        unseen = sorted(oracle.native.counted & seen.values.keys() - seen.counted)
        if unseen and not failure:
            detail = (
                f"The candidate changes {unseen[0]} but not its version counter, so autograd "
                "cannot notice. Call torch.autograd.graph.increment_version on it."
            )
            if not (self.options.strict or self.options.own):
                return Ruling(None, worst, note=detail)
            failure = Failure(check="mutation", detail=detail)
        return Ruling(failure, worst, note=oracle.note)

    def _in_little_memory(self, seen: Observation, oracle: Oracle, rule: Rule) -> Ruling | None:
        """For a very large trial of a plain function of its inputs. None if there is no way."""
        recipe, trial = oracle.recipe, oracle.recipe.trial
        unusual = oracle.mutated or self._reference.random_in(trial) or trial.gradients
        if recipe.elements <= slices.SLICED_FROM or unusual or not self._trivial.all_failed:
            return None
        if not rule.given and comparison.surely_right(seen, oracle):
            return Ruling()
        # Each slice would take all of a module's state into float64.
        if recipe.elements <= 2 * sum(x.numel() for x in self._state) or not self._row_arguments:
            return None
        return slices.ruling_on(seen, oracle, self._row_arguments, rule)

    @functools.cached_property
    def _row_arguments(self) -> tuple[int, ...]:
        return slices.row_arguments(self._reference.ordinary) if self._reference.ordinary else ()

    @functools.cached_property
    def _state(self) -> list[torch.Tensor]:
        return tensors_in(self.problem.reference("meta"))

    def _float64_bytes(self, oracle: Oracle) -> int:
        """Roughly: copies of the inputs and of the largest value between, and the evidence."""
        given = [*tensors_in(self.problem.example), *self._state]
        largest = max((x.numel() for x in given), default=0)
        between = oracle.recipe.elements * (oracle.recipe.elements > largest)
        results = sum(x.numel() for x in oracle.native.values.values())
        return 24 * sum(map(_numbers_in, given)) + 24 * between + 52 * results

    def _tolerance(self, oracle: Oracle) -> Rule:
        trial, strict = oracle.recipe.trial, self.options.strict or self.options.own
        infinite = trial.values in NONFINITE
        # NaN that an input brings must be passed on. NaN that the reference makes marks the edge
        # of its domain, and what inf - inf gives depends on the order of a sum.
        nan_binds = trial.values in NAN or (strict and not infinite)
        nan_binds &= not (oracle.survey.adds_causal_mask and trial.values in NAN)
        # What an infinity is multiplied by may have underflowed, in one order and not in another.
        strict &= not oracle.survey.ops & {"prod", "cumprod"}
        return Rule(nan_binds, strict or not infinite, self.options.rtol, self.options.atol)

    def _floors(self, oracle: Oracle) -> dict[str, float]:
        """The least conditioning term, from ordinary values of the same shape."""
        trial = oracle.recipe.trial
        if not oracle.recipe.large and trial.values not in GIVEN:
            ordinary = self.space.recipe(replace(trial, values=self._plan.values))
            oracle = self._reference.oracle(ordinary) or oracle
        return {name: item.lower_quartile() for name, item in oracle.evidence(1).items()}

    def _sampled(self, seen: Observation, oracle: Oracle) -> Failure | None:
        names = sorted(self._reference.random_in(oracle.recipe.trial) & oracle.native.values.keys())
        if not names:
            return None
        few = oracle.recipe.large or any(oracle.native.values[name].numel() > 64 for name in names)
        many = len(seen.samples.get(names[0], ())) > FEW_DRAWS
        expected = oracle.samples(names, 640 if many and not few else 160)
        allowed = comparison.tf32_share(oracle)
        for name in names:
            if name not in seen.samples:
                return Failure(
                    check="mutation",
                    detail=f"The reference changes {name} in place, and the candidate does not.",
                )
            if how := sampling.disagreement(seen.samples[name], expected[name], allowed):
                return Failure(
                    check="statistics", detail=f"{name} has the wrong distribution: {how}."
                )
        for one, other in itertools.pairwise(names):
            if how := sampling.dependence(seen.samples, expected, one, other, allowed):
                return Failure(
                    check="statistics",
                    detail=f"{one} and {other} depend on each other wrongly: {how}.",
                )
        return None


def _numbers_in(tensor: torch.Tensor) -> int:
    """Each entry of a CSR tensor has an index. Without data, its entries may be unknown."""
    entries = tensor.values().numel() if tensor.is_sparse_csr else 0
    return 2 * entries or tensor.numel()
