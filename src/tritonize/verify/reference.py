"""Find out which inputs the reference takes, and keep its answers to them."""

import contextlib
from collections import OrderedDict
from dataclasses import replace

import torch

from tritonize.problem.errors import user_error
from tritonize.problem.gradients import NO_RESULT, nothing_to_differentiate, results_in
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec
from tritonize.verify import calls, memory, plan
from tritonize.verify.oracle import Oracle
from tritonize.verify.space import Space
from tritonize.verify.trial import GIVEN, INFINITE, Plan, Recipe, Trial

LARGE = 1 << 21
"""From this many elements on, a trial stays on the GPU."""
LARGEST_WITHOUT_GPU = 1 << 25
_KEPT_ORACLES = 160


class Reference:
    def __init__(self, spec: ProblemSpec, gpu: bool) -> None:
        self.gpu, self.problem = gpu, load_problem(spec)
        # Small trials run on the CPU, where a bad index is an exception and not a broken context.
        self.space = Space(self.problem)
        self._oracles: OrderedDict[Trial, Oracle | None] = OrderedDict()
        self._error: Exception | None = None
        self.random: set[str] = set()
        self._other_random: set[str] = set()
        """The values that are random in a module's other mode."""
        self.ordinary: Oracle | None = None
        """The answer to a small trial, where there are such."""
        self.plan = self._probe()
        if self.problem.settings.backward:
            self.plan = self._probe_training()

    def random_in(self, trial: Trial) -> set[str]:
        return self._other_random if trial.other_mode else self.random

    def oracle(self, recipe: Recipe) -> Oracle | None:
        """None if the reference does not take this input, or its answer is undefined."""
        key = replace(recipe.trial, order="forward", config=0, later=False, after=None, draws=1)
        if key in self._oracles:
            self._oracles.move_to_end(key)
            return self._oracles[key]
        oracle = None
        try:
            if not recipe.large:
                oracle = Oracle(self.problem, recipe, self.space.device)
            # Autocast means something else on the CPU, where the input has now proved safe.
            if recipe.large or (self.gpu and self.problem.settings.autocast):
                oracle = Oracle(self.problem, recipe, "cuda" if self.gpu else "cpu")
        except Exception as error:
            memory.raise_if_ran_out(error)
            oracle, self._error = None, error
        # Writing to an expanded tensor is as undefined as a cast that overflows.
        if oracle and key.values not in GIVEN:
            # So is the CPU's median of one, which takes a stride of 0 for 1.
            needs_room = oracle.mutated or oracle.survey.ops & {"median", "nanmedian"}
            overlaps = needs_room and key.layout.startswith("expanded")
            # Attention gives zeros where every score is -inf, by a convention meant for masks.
            is_masked = oracle.survey.attends and key.values in INFINITE
            if overlaps or oracle.survey.undefined or is_masked:
                oracle = None
        if oracle and key.other_scalars and key.scalar and oracle.random_values():
            oracle = None  # A flag has turned dropout on.
        if recipe.elements <= LARGE:
            self._oracles[key] = oracle
            if len(self._oracles) > _KEPT_ORACLES:
                self._oracles.popitem(last=False)
        return oracle

    def _probe(self) -> Plan:
        space, notes = self.space, []
        found = None
        if not self.problem.make_inputs and space.can_generate:
            # Some meta kernels skip a check of sizes. The first start's sizes all differ, so real
            # values refuse it if two sizes were wrongly taken for free.
            found = self._generated(True, 1) or self._generated(False) or self._generated(True)
            if found is None and self.gpu and space.device == "cpu":
                space.device = "cuda"  # The reference may use an op that only CUDA has.
                found = self._generated(True)
        if found is None:
            space.symbols = []
            self._oracles.clear()
            values = "make_inputs" if self.problem.make_inputs else "example"
            if not self.problem.make_inputs:
                notes.append(
                    "The reference takes no generated input, so only the example's sizes and "
                    "kind of values were tried. Add make_inputs(seed) to widen that."
                )
            recipe = space.recipe(Trial((), values))
            recipe = replace(recipe, large=self.gpu and recipe.elements > LARGE)
            if recipe.large or recipe.elements <= LARGEST_WITHOUT_GPU:
                found = self.oracle(recipe)
                if found is None:
                    assert self._error is not None
                    advice = "Fix the reference, or its example inputs."
                    raise user_error(self._error, "running the reference", advice)
        else:
            values, self.ordinary = found.recipe.trial.values, found
            space.learn(found.survey)
            if space.loops:
                notes.append("The reference loops in Python, so its loop was not made very long.")
        self.random = found.random_values() if found else set()
        names = tuple(symbol.name for symbol in space.symbols)
        starts = tuple(plan.starts(space))
        found_plan = Plan(names, space.example, starts, values, bool(self.random), tuple(notes))
        found_plan = replace(found_plan, last_op=found.survey.last if found else "")
        if isinstance(module := self.problem.reference("meta"), torch.nn.Module):
            return replace(found_plan, mode="train" if module.training else "eval")
        return found_plan

    def _probe_training(self) -> Plan:
        """Raises InputError unless the reference has a backward pass."""
        found = replace(self.plan, backward=True, mode_matters=bool(self.plan.mode))
        trial = self.ordinary.recipe.trial if self.ordinary else Trial((), found.values)
        recipe = self.space.recipe(trial)
        recipe = replace(recipe, large=self.gpu and recipe.elements > LARGE)
        if not recipe.large and recipe.elements > LARGEST_WITHOUT_GPU:
            return found
        asking = replace(recipe, trial=replace(trial, gradients=True))
        if self.oracle(asking) is None and (error := self._error):
            device = "cuda" if recipe.large else self.space.device
            call, _ = calls.differentiable(calls.build(self.problem, asking, device), asking.trial)
            has_gradient = True
            with contextlib.suppress(Exception), self.problem.running(device):
                has_gradient = any(x.requires_grad for x in results_in(call.function(*call.args)))
            if not has_gradient:
                raise nothing_to_differentiate(self.problem.name, NO_RESULT)
            advice = "With --backward, PyTorch itself must be able to."
            raise user_error(error, "differentiating the reference", advice)
        other = found.mode and self.oracle(replace(recipe, trial=replace(trial, other_mode=True)))
        if not other or not (usual := self.oracle(recipe)):
            return found
        self._other_random = other.random_values()
        ours, theirs = usual.native.values, other.native.values
        same = ours.keys() == theirs.keys() and all(torch.equal(ours[n], theirs[n]) for n in ours)
        return replace(found, mode_matters=not same, other_random=bool(self._other_random))

    def _generated(self, on_meta: bool, starts: int = 4) -> Oracle | None:
        """The answer to an ordinary trial, if sizes can be inferred under which there is one."""
        self._oracles.clear()
        self.space.infer_sizes(on_meta)
        for sizes in plan.starts(self.space)[:starts]:
            if self.space.elements(sizes) > LARGEST_WITHOUT_GPU:
                continue
            if not self.space.infer_integers(sizes):
                continue
            recipes = (self.space.recipe(Trial(sizes, v)) for v in ("normal", "uniform", "offset"))
            taken = []
            for oracle in filter(None, map(self.oracle, recipes)):
                if all(not x.double().isnan().any() for x in oracle.native.values.values()):
                    return oracle
                taken.append(oracle)
            if taken:
                return taken[0]
        return None
