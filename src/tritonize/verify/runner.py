"""The candidate's process: run it on a trial and report what it did. No answer is known here."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tritonize.compat import torch_sharing, triton_jit
from tritonize.compat.torch_modes import has_custom_backward
from tritonize.compat.torch_tensors import version
from tritonize.compat.triton_autotune import configured
from tritonize.errors import InputError
from tritonize.launches.compile import precompile
from tritonize.launches.interpreter import OverBudget, mend, scheduled
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec
from tritonize.problem.tensors import tensors_in
from tritonize.records.verdict import Failure
from tritonize.runtime.launcher import gpu_names
from tritonize.verify import calls, consistency, decoration, memory, overflow, sanitizer, transfer
from tritonize.verify.absent import stand_in_gpu
from tritonize.verify.ahead import launches_of
from tritonize.verify.calls import Call, Observation
from tritonize.verify.candidates import Loaded
from tritonize.verify.faults import classified, is_deliberate, may_want_gpu
from tritonize.verify.guards import Guards, Watch, gaps, poisoned
from tritonize.verify.sampling import thinned
from tritonize.verify.state import keeping_in_place
from tritonize.verify.trees import leaves
from tritonize.verify.trial import FEW_DRAWS, Candidate, Recipe, Run

_SAMPLING_SECONDS = 3.0
_OVERWRITES = (
    "The backward pass overwrites grad_output, which autograd may give to others too.",
    "It is used as the buffer for a result.",
)


class _Found(Exception):
    """A fault that shows without the reference's answer."""

    def __init__(self, check: Any, detail: str, cause: str = "") -> None:
        self.failure = Failure(check=check, detail=detail, cause=cause)


class _NoGradients(Exception):
    """The candidate has no backward pass, and none is required of it."""


class Runner:
    def __init__(self, spec: ProblemSpec, gpu: bool, folder: str) -> None:
        self.device, self.folder = "cuda" if gpu else "cpu", folder
        if gpu:
            _start_triton()
        else:
            mend()
        self.problem = load_problem(spec)
        self._kept: list[torch.Tensor] = []
        self._launched: list[str] = []
        self._precompiled: set[str] = set()

    def load(self, candidate: Candidate) -> Failure | None:
        """Raises InputError for a file that cannot be read, or that lacks the definition."""
        self.candidate = candidate
        try:
            self.loaded = Loaded(candidate, self.problem)
        except InputError as error:
            if error.__cause__ is None or isinstance(error.__cause__, SyntaxError):
                raise
            if may_want_gpu(error.__cause__):
                return Failure(check="no-gpu", detail=f"The candidate needs a GPU. {error}")
            return Failure(check="load", detail=str(error))
        self.loaded.require_matching_state()
        return None

    def precompile(self, candidate: Candidate, recipes: Sequence[Recipe]) -> None:
        """Compile for all these trials at once, from a second copy that leaves the first unused."""
        spare, launches = Loaded(candidate, self.problem), []
        spare.assume_gpu(gpu_names(torch.device(self.device)))
        # On the meta device a sparse tensor has no entries, and their number chooses the launch.
        sparse = any(x.layout != torch.strided for x in tensors_in(self.problem.example))
        for recipe in recipes:
            device = "cpu" if sparse and not recipe.large else "meta"
            with contextlib.suppress(Exception):  # It will raise again in the trial.
                launches += launches_of(spare, recipe, device)[0]
        precompile(launches, done=self._precompiled)

    def run(self, recipe: Recipe, budget: float = math.inf, share: bool = True) -> Run:
        trial, watch = recipe.trial, Watch(Guards())
        self._launched, extra = [], False
        try:
            reference = calls.build(self.problem, recipe, self.device, watch.guards.adopt)
        except Exception as error:
            if not memory.ran_out(error):
                raise
            return Run(skipped=f"The GPU has too little memory for {recipe.description}")
        watch.guards.forget_originals()
        with (
            scheduled(trial.order, budget) as schedule,
            configured(trial.config) as tuners,
            triton_jit.intercepted(self._note_launch, run=True),
            stand_in_gpu(),
        ):
            try:
                call = self.loaded.instead_of(reference, recipe, self.device)
                extra = _held(call) > _held(reference)
                del reference
                seen = self._trial(call, recipe, watch)
                run = Run(transfer.packed(seen, recipe.large, self.folder, share, self._kept))
            except OverBudget:
                run = Run(too_long=True)
            except _Found as found:
                run = Run(failure=found.failure)
            except _NoGradients:
                run = Run()
            except (Exception, SystemExit) as error:
                run = classified(error, self.loaded.file, bool(self._launched))
        run.extra_state = extra
        run.work, run.torch_ops = schedule.spent, list(watch.ops)
        run.kernels = list(dict.fromkeys(self._launched))
        run.configs = max(tuners.configs.values(), default=1)
        run.chosen = "; ".join(dict.fromkeys(tuners.chosen))
        return run

    def run_without_kernels(self, recipe: Recipe) -> Run:
        """What the candidate gives when its launches do nothing."""
        self._launched = []
        try:
            spare = Loaded(self.candidate, self.problem)
            call = spare.instead_of(
                calls.build(self.problem, recipe, self.device), recipe, self.device
            )
            with triton_jit.intercepted(self._note_launch, run=False), stand_in_gpu():
                seen = self._trial(call, recipe, Watch(Guards()))
        except Exception:
            return Run()
        return Run(transfer.packed(seen, False, self.folder, False, []), kernels=self._launched)

    def inconsistency(self, recipe: Recipe, names: Sequence[str]) -> Run:
        """Whether the gradients of these inputs are those of the candidate's own forward pass."""
        trial = recipe.trial
        reference = calls.build(self.problem, recipe, self.device)
        try:
            with scheduled("forward"), configured(0), stand_in_gpu():
                call = self.loaded.instead_of(reference, recipe, self.device)
                self._call(call.copy(self.device), recipe, Watch(Guards()))
                found = consistency.errors(self.problem, call, trial, self.device, names)
        except _Found as fault:
            return Run(failure=fault.failure)
        except (Exception, SystemExit) as error:
            return classified(error, self.loaded.file, launched=True)
        if found is None:
            return Run(skipped="torch.manual_seed does not fix the candidate's result")
        for name, errors in found.items():
            if not any(error <= consistency.ALLOWED for error in errors):
                detail = (
                    f"The gradient of {name} is not that of the candidate's own forward pass "
                    f"under the same seed: it is {min(errors):.0%} off."
                )
                cause = "The backward pass draws other random numbers, or leaves out a factor."
                return Run(failure=Failure(check="gradient", detail=detail, cause=cause))
        return Run()

    def falls_back(self, real: Recipe, small: Recipe) -> bool:
        with contextlib.suppress(Exception):  # It needs values.
            return decoration.falls_back(self.candidate, self.problem, real, small)
        return False

    def only_copies(self, recipe: Recipe, op: str) -> bool:
        with contextlib.suppress(Exception), configured(0), stand_in_gpu():
            return decoration.only_copies(self.candidate, self.problem, recipe, self.device, op)
        return False

    def wrapped_access(self, recipe: Recipe) -> str | None:
        with configured(0), stand_in_gpu():
            return overflow.wrapped_access(self.loaded, recipe)

    def unwritten_end(self, recipe: Recipe) -> str | None:
        with configured(0), stand_in_gpu():
            return overflow.unwritten_end(self.loaded, recipe)

    def sanitize(self, tool: str, recipes: Sequence[Recipe]) -> Failure | None:
        return sanitizer.sanitize(tool, self.problem.spec, self.candidate, recipes, self.device)

    def release(self) -> None:
        """Give back the GPU memory of a large trial, which the judge or a timer will need."""
        self._kept.clear()
        if self.device == "cuda":
            torch.cuda.ipc_collect()
            memory.give_back()

    def trim(self) -> None:
        memory.give_back(sum(tensor.nbytes for tensor in self._kept))

    def close(self) -> None:
        torch_sharing.remove_counter_files()

    def _note_launch(self, kernel: Any, *_: Any) -> None:
        self._launched.append(kernel.__name__)

    def _trial(self, call: Call, recipe: Recipe, watch: Watch) -> Observation:
        trial = recipe.trial
        if recipe.earlier:
            args = calls.build(self.problem, recipe.earlier, self.device, watch.guards.adopt).args
            # It may refuse those sizes, which other trials report.
            with contextlib.suppress(Exception):
                self._call(dataclasses.replace(call, args=args), recipe.earlier, watch)
            self._launched.clear()  # A refusal of this call still comes before any launch.
        torch.manual_seed(trial.seed)
        if trial.later:
            seen = self._second_call(call, recipe, watch)
        elif trial.draws > 1:
            seen = self._sample(call, recipe, watch)
        else:
            seen = self._call(call, recipe, watch)
        if breach := watch.guards.breach():
            raise _Found("out-of-bounds", breach, "A store's mask is missing or too wide.")
        return seen

    def _call(self, call: Call, recipe: Recipe, watch: Watch | None) -> Observation:
        call, wanted = calls.differentiable(call, recipe.trial)
        inputs = call.inputs()
        before = {name: calls.fingerprint(tensor) for name, tensor in inputs.items()}
        versions = {name: version(tensor) for name, tensor in inputs.items()}
        around = [] if recipe.large else gaps(list(inputs.values()))
        with self.problem.running(self.device), watch or contextlib.nullcontext():
            result = call.function(*call.args)
            differentiate = _required_gradients if self.problem.settings.backward else _gradients
            gradients = differentiate(result, wanted, recipe) if recipe.trial.gradients else {}
        if self.device == "cuda":
            torch.cuda.synchronize()
        if around and not all(map(torch.equal, around, gaps(list(inputs.values())))):
            detail = "A kernel wrote between the elements of a view, into memory that is not its."
            raise _Found("out-of-bounds", detail, "It takes the tensor for contiguous.")
        seen = calls.observe(result, inputs, with_devices=recipe.large)
        for name, tensor in call.inputs().items():
            if name in before and not torch.equal(calls.fingerprint(tensor), before[name]):
                seen.values[name] = calls.dense(tensor)
        seen.values |= gradients
        seen.counted = {
            name for name, tensor in inputs.items() if version(tensor) != versions[name]
        }
        return seen

    def _second_call(self, call: Call, recipe: Recipe, watch: Watch) -> Observation:
        """Call on other values first. The second call is unwatched, as a user's would be."""
        inputs = call.inputs()
        dense = {
            n: x for n, x in inputs.items() if x.layout == torch.strided and 0 not in x.stride()
        }
        values = {name: tensor.detach().clone() for name, tensor in dense.items()}
        other = dataclasses.replace(recipe.trial, seed=recipe.trial.seed + 1)
        decoys = calls.build(self.problem, dataclasses.replace(recipe, trial=other), self.device)
        if all(x.shape == inputs[n].shape for n, x in decoys.inputs().items() if n in inputs):
            for name, decoy in decoys.inputs().items():
                if name in dense:
                    dense[name].detach().copy_(decoy.detach())
        with keeping_in_place(call.function, inputs.values()):
            first = self._call(call, recipe, watch)
        shared = {name for name, other in first.aliases if other in inputs}
        own = {
            name: first.values[name] for name in first.values.keys() & first.kinds.keys() - shared
        }
        marks = {name: calls.fingerprint(tensor) for name, tensor in own.items()}
        for name, tensor in call.inputs().items():
            if name in values:
                tensor.detach().copy_(values[name])
        seen = self._call(call, recipe, None)
        for name, tensor in own.items():
            if not torch.equal(calls.fingerprint(tensor), marks[name]):
                detail = f"A second call overwrote the {name} of the first."
                raise _Found("aliasing", detail, "The output buffer is kept and used again.")
        return seen

    def _sample(self, call: Call, recipe: Recipe, watch: Watch) -> Observation:
        pristine = call.copy(self.device)
        deadline = time.monotonic() + _SAMPLING_SECONDS
        seen = self._call(call, recipe, watch)
        for name, values in seen.values.items():
            if (count := int(poisoned(values).sum())) > 0:
                raise _Found("unwritten", f"{count:,} elements of {name} were never written.")
        names = seen.values.keys() | (set() if recipe.large else call.inputs().keys())
        rows: dict[str, list[torch.Tensor]] = {name: [] for name in names}
        for count in range(recipe.trial.draws):
            if count >= FEW_DRAWS and time.monotonic() > deadline:
                break
            again = pristine.copy(self.device)
            with self.problem.running(self.device), scheduled(recipe.trial.order):
                found = calls.observe(again.function(*again.args), {}).values | again.inputs()
            for name, row in rows.items():
                row.append(thinned(calls.dense(found[name])))
        seen.samples = {name: torch.stack(row) for name, row in rows.items()}
        return seen


def _held(call: Call) -> int:
    return len(tensors_in(call.function)) if isinstance(call.function, torch.nn.Module) else 0


def _gradients(result: Any, wanted: dict[str, torch.Tensor], recipe: Recipe) -> dict[str, Any]:
    if not has_custom_backward([leaf for leaf in leaves(result) if isinstance(leaf, torch.Tensor)]):
        raise _NoGradients
    try:
        return calls.backward(result, wanted, recipe)
    except calls.CotangentChanged:
        raise _Found("gradient", *_OVERWRITES) from None
    except (RuntimeError, NotImplementedError) as error:
        # A file may say that it is forward-only by raising in backward.
        if is_deliberate(error) and type(error) in (RuntimeError, NotImplementedError):
            raise _NoGradients from None
        raise


def _required_gradients(
    result: Any, wanted: dict[str, torch.Tensor], recipe: Recipe
) -> dict[str, Any]:
    outputs = [leaf for leaf in leaves(result) if isinstance(leaf, torch.Tensor)]
    if not wanted:
        return {}
    if not any(x.requires_grad for x in outputs):
        if not all(x.numel() for x in (*outputs, *wanted.values())):
            raise _NoGradients  # An early return for an empty tensor.
        detail = "The candidate is forward only: no result requires a gradient."
        raise _Found("gradient", detail, "Its kernels are not in a torch.autograd.Function.")
    try:
        return calls.backward(result, wanted, recipe, required=True)
    except calls.CotangentChanged:
        raise _Found("gradient", *_OVERWRITES) from None


def _start_triton() -> None:
    """The first compilation hashes Triton and builds its driver. Pay for that while waiting."""

    @triton.jit
    def clear(pointer):  # type: ignore[no-untyped-def]
        tl.store(pointer, 0)

    guards = Guards()
    tensor = guards.adopt(torch.ones(1, device="cuda"))
    clear[(1,)](tensor)
    guards.breach()
    gaps([tensor])
    torch.ones(1, device="meta").softmax(0).add(1)  # Meta kernels import much on first use.
