"""The reference's answer to one trial, in its own precision and in float64, with its errors."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tritonize.compat.torch_tensors import version
from tritonize.problem.load import Problem
from tritonize.problem.tensors import HALVES, pieces
from tritonize.verify import calls
from tritonize.verify.calls import Call, Observation
from tritonize.verify.memory import raise_if_ran_out
from tritonize.verify.precision import Coarse, Defaults, Exact, Nudged, may_use_tf32, widened
from tritonize.verify.sampling import thinned
from tritonize.verify.survey import Survey
from tritonize.verify.tolerance import Evidence, distance
from tritonize.verify.trial import OFF_BOUNDARY, Recipe

EFFORTS = ((0, 0), (1, 1), (8, 4), (32, 4))
"""Jittered inputs and pairs of nudges. More only widens the tolerance, so a pass ends the climb."""

_UNORDERED_TIES = {"sort", "topk", "median", "mode", "kthvalue"}


class Oracle:
    """Building one raises whatever the reference raises."""

    def __init__(
        self, problem: Problem, recipe: Recipe, device: str, call: Call | None = None
    ) -> None:
        """`call` takes the place of the recipe's own."""
        self.problem, self.recipe, self.device = problem, recipe, device
        self._call = call or (None if recipe.large else calls.build(problem, recipe, device))
        self._defaults = Defaults()
        self.survey = Survey()
        self.mutated: list[str] = []
        self.native = self.run(self.fresh(), self._defaults.applied(False), self.survey, first=True)
        doubles = {torch.float64, torch.complex128}
        self.eps = 2.0**-52 if self.survey.dtypes and self.survey.dtypes <= doubles else 2.0**-23
        self.nudge = max(32, math.sqrt(self.survey.reduction) / 4) * self.eps
        self._single = not self.survey.dtypes & doubles
        self.tf32 = torch.float32 in self.survey.dtypes and may_use_tf32(
            self.survey.ops, problem.settings.tf32
        )
        self.note = ""
        self._evidence: dict[str, Evidence] | None = None
        self._jitters = self._pairs = 0
        self._samples: dict[str, torch.Tensor] = {}

    def fresh(self) -> Call:
        if self._call is None:
            return calls.build(self.problem, self.recipe, self.device)
        return self._call.copy(self.device)

    def run(self, call: Call, *modes: Any, first: bool = False, seed: int = 0) -> Observation:
        call, wanted = calls.differentiable(call, self.recipe.trial)
        inputs = call.inputs()
        before = {name: (version(x), calls.fingerprint(x)) for name, x in inputs.items() if first}
        torch.manual_seed(self.recipe.trial.seed + seed)
        with contextlib.ExitStack() as stack:
            for context in (self.problem.running(self.device), *modes):
                stack.enter_context(context)
            result = call.function(*call.args)
            required = self.problem.settings.backward
            gradients = calls.backward(result, wanted, self.recipe, required) if wanted else {}
        after = call.inputs()  # A module may have put a new tensor in a buffer's place.
        for name, (count, values) in before.items():
            now = after.get(name, inputs[name])
            if version(inputs[name]) != count or not torch.equal(calls.fingerprint(now), values):
                self.mutated.append(name)
        seen = calls.observe(result, inputs, with_devices=self.recipe.large)
        seen.counted = {
            name for name, (count, _) in before.items() if version(inputs[name]) != count
        }
        seen.values |= {name: calls.dense(after[name]) for name in self.mutated} | gradients
        return seen

    def evidence(self, effort: int = 0) -> dict[str, Evidence]:
        """What is known of each value of the observation, after this much of `EFFORTS`."""
        if self._evidence is None:
            exact = self._attempt(lambda: self._exact(self.fresh(), Exact(self._single)))
            if exact is None:
                self.note = "The reference cannot run in float64, so its own result stood in."
            loose = bool(self.survey.ops & _UNORDERED_TIES)
            evidence = {
                name: Evidence(native, (exact or self.native.values)[name], self.nudge, loose)
                for name, native in self.native.values.items()
            }
            if self.tf32:  # The CPU never rounds so, and cuDNN only with some algorithms.
                mode = Coarse(None, self.problem.settings.tf32, nearest=True)
                rounded = self._attempt(lambda: self.run(self.fresh(), mode).values)
                for name, values in (rounded or {}).items():
                    evidence[name].in_tf32 = values.reshape(-1)
            self._evidence = evidence
        jitters, pairs = EFFORTS[effort]
        while self._jitters < jitters and not self.note:
            self._jitters += 1
            self._jitter(self._evidence)
        while self._pairs < pairs:
            self._pairs += 1
            for sign in (1, -1):
                self._nudge(self._evidence, sign)
        return self._evidence

    def allow_for_the_gpu(self) -> bool:
        """Count the error of the reference's own run on the GPU. False if that adds nothing.

        Its libraries may round more than the CPU's, as cuBLAS does when it splits a long sum.
        """
        evidence = self.evidence()
        if self.device == "cuda" or any(item.on_gpu is not None for item in evidence.values()):
            return False
        if self.survey.attends and self.recipe.trial.layout in OFF_BOUNDARY:
            return False
        values = self._attempt(lambda: Oracle(self.problem, self.recipe, "cuda").native.values)
        for name, value in (values or {}).items():
            error = distance(value.cpu(), evidence[name].exact)
            # cuDNN may pad with zero weights, which spread an input's NaN or infinity further.
            spread = value.cpu().isnan() & (error > 0) & ("convolution" in self.survey.ops)
            error = error.nan_to_num_(0, 0).masked_fill_(spread, math.inf)
            evidence[name].on_gpu = error.contiguous()
        return bool(values)

    def forget(self) -> None:
        """Free the memory that the evidence takes."""
        self._evidence, self._jitters, self._pairs = None, 0, 0

    def random_values(self) -> set[str]:
        """The values that change with the seed. Dropout with p=0 draws numbers but has none."""
        others = [self.run(self.fresh(), seed=n).values for n in range(1, 9 * self.survey.seeded)]
        return {
            name
            for name, x in self.native.values.items()
            if any(not torch.equal(calls.bits(x), calls.bits(other[name])) for other in others)
        }

    def samples(self, names: list[str], count: int) -> dict[str, torch.Tensor]:
        """A part of these values from each of `count` calls, none seeded as the candidate's."""
        if len(self._samples.get(names[0], ())) < count:
            rows: dict[str, list[torch.Tensor]] = {name: [] for name in names}
            call = self.fresh()
            torch.manual_seed(self.recipe.trial.seed + 1_000_003)
            with self.problem.running(self.device):
                for _ in range(count):
                    call = self.fresh() if self.mutated else call
                    found = calls.observe(call.function(*call.args), {}).values | call.inputs()
                    for name, row in rows.items():
                        row.append(thinned(calls.dense(found[name])))
            self._samples = {name: torch.stack(row) for name, row in rows.items()}
        return self._samples

    def _exact(self, call: Call, mode: Exact) -> dict[str, torch.Tensor]:
        plain = torch.autocast(self.device, enabled=False)
        return self.run(call.mapped(widened), plain, self._defaults.applied(True), mode).values

    def _attempt(
        self, run: Callable[[], dict[str, torch.Tensor]]
    ) -> dict[str, torch.Tensor] | None:
        """The values, unless the reference refuses these inputs or gives other shapes for them."""
        try:
            values = run()
        except Exception as error:
            raise_if_ran_out(error)
            return None
        shapes = [{name: x.shape for name, x in v.items()} for v in (values, self.native.values)]
        return values if shapes[0] == shapes[1] else None

    def _jitter(self, evidence: dict[str, Evidence]) -> None:
        generator = torch.Generator(self.device).manual_seed(self._jitters)
        half = next((dtype for dtype in HALVES if dtype in self.survey.dtypes), None)
        # Autocast would round a smaller move away, and every draw would repeat the first's luck.
        settings = self.problem.settings
        coarse = half if settings.backward and settings.autocast else None
        call = self.fresh().mapped(lambda tensor: _jittered(tensor, generator, coarse))
        modes = Coarse(half, self.problem.settings.tf32), sdpa_kernel(SDPBackend.MATH)
        exact = self._attempt(lambda: self._exact(call.copy(self.device), Exact(self._single)))
        native = exact and self._attempt(lambda: self.run(call, *modes).values)
        if exact and native:
            for name, item in evidence.items():
                item.add_error(distance(native[name], exact[name]))

    def _nudge(self, evidence: dict[str, Evidence], sign: int) -> None:
        if self.note:
            factor = 1 + sign * self.nudge
            call = self.fresh().mapped(lambda x: x.detach() * factor if calls.inexact(x) else x)
            values = self._attempt(lambda: self.run(call).values)
        else:
            mode = Nudged(self.nudge, self.eps, 100_000 * self._pairs, sign, self._single)
            values = self._attempt(lambda: self._exact(self.fresh(), mode))
        for name, moved in (values or {}).items():
            evidence[name].add_move(distance(moved, evidence[name].exact))


def _jittered(
    tensor: torch.Tensor, generator: torch.Generator, coarse: torch.dtype | None = None
) -> torch.Tensor:
    if not calls.inexact(tensor) or tensor.layout != torch.strided or tensor.itemsize == 1:
        return tensor
    size = max(2 * torch.finfo(coarse or tensor.dtype).eps, 2.0**-10)
    result, top = torch.empty_like(tensor), 1.0
    if coarse:  # A long sum of one sign averages its terms' moves out, and would round as before.
        top -= size * torch.rand((), generator=generator, device=tensor.device).item()
    for target, part in zip(pieces(result), pieces(tensor.detach()), strict=True):
        # Towards zero, which keeps a probability one.
        draws = torch.rand(part.shape, generator=generator, device=part.device)
        target.copy_(part * draws.mul_(-size).add_(top))
    return result
