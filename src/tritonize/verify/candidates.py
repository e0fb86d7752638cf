"""A candidate is a file, or a callable taken from a running program."""

import dataclasses
import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

from tritonize.compat.triton_pickling import reduce_kernel
from tritonize.errors import InputError
from tritonize.problem.choose import choose_candidate
from tritonize.problem.devices import Device
from tritonize.problem.errors import shown
from tritonize.problem.files import import_file, remember_source
from tritonize.problem.live import adopt
from tritonize.problem.load import Problem, build_candidate, renamed_state
from tritonize.problem.pickling import Pickler
from tritonize.problem.tensors import copied, tensors_in
from tritonize.verify.calls import Call, resized
from tritonize.verify.trial import Candidate, LiveCandidate, Recipe


class _KernelPickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        return reduce_kernel(value) or super().reducer_override(value)


def live_candidate(target: Any, isolate: bool = True) -> LiveCandidate:
    if not callable(target):
        raise InputError(f"The candidate is a {type(target).__name__}, which cannot be called.")
    file = io.BytesIO()
    pickler = _KernelPickler(file)
    try:
        pickler.dump(target)
    except Exception as error:
        if not isolate:
            return LiveCandidate(target=target)
        raise InputError(
            f"The candidate cannot be sent to a worker process: {error}. "
            "Pass isolate=False to work in this process, where nothing is pickled."
        ) from error
    return LiveCandidate(file.getvalue(), pickler.sources())


class Loaded:
    """A candidate, imported afresh: with empty caches, as for a user's first call."""

    def __init__(self, candidate: Candidate, problem: Problem) -> None:
        self.problem = problem
        self._globals: dict[str, Any] = {}
        if isinstance(candidate, LiveCandidate):
            self.file = ""
            for name, text in candidate.sources.items():
                remember_source(name, text)
            self.target = candidate.target or pickle.loads(candidate.pickled)
        else:
            module = import_file(candidate.path)
            self.file, self._globals = str(module.__file__), vars(module)
            self.target = choose_candidate(module, candidate.name, problem.name, problem.is_module)
        self._where = shown(self.file) if self.file else "the candidate"

    def assume_gpu(self, names: tuple[str, ...]) -> None:
        """A generated file asks its tensors which GPU to configure for. Meta tensors cannot say."""
        if "TUNED" in self._globals and "gpu_names" in self._globals:
            self._globals["gpu_names"] = lambda device: names

    def has_entries_for(self, gpu: str) -> bool:
        table = self._globals.get("TUNED")
        return isinstance(table, dict) and any(
            isinstance(key, tuple) and gpu in key for key in table
        )

    def built(self, reference: Callable[..., Any], device: Device) -> Callable[..., Any]:
        """The function, or the module with the state of `reference`, at the example's sizes."""
        return self._build(self.problem, reference, device)

    def _build(self, problem: Problem, reference: Any, device: Device) -> Callable[..., Any]:
        inherits = isinstance(self.target, type) and "__init__" not in vars(self.target)
        # PyTorch cannot load a sparse tensor into one that has another number of entries.
        if inherits and any(x.layout != torch.strided for x in tensors_in(reference)):
            return adopt(self.target, copied(reference, device))
        return build_candidate(self.target, self._where, problem, reference, device)

    def instead_of(self, reference: Call, recipe: Recipe, device: str) -> Call:
        """The same call of the candidate. A module gets the state of the reference."""
        problem = resized(self.problem, recipe)
        # A small reference is built on the CPU, whose random numbers are not a GPU's.
        origin = "cpu" if recipe.trial.as_built and not recipe.large else device
        function = self._build(problem, reference.function, origin)
        function = function if origin == device else copied(function, device)
        renamed = {}
        if isinstance(function, torch.nn.Module) and isinstance(
            reference.function, torch.nn.Module
        ):
            renamed = renamed_state(reference.function, function)
        return dataclasses.replace(reference, function=function, renamed=renamed)

    def require_matching_state(self) -> None:
        """Raise InputError if a module cannot take the reference's state at the example's sizes."""
        if not (self.problem.is_module and isinstance(self.target, type | torch.nn.Module)):
            return
        try:
            self.built(self.problem.reference("meta"), "meta")
        except Exception as error:  # Any other will be raised again in a trial.
            if isinstance(error, InputError) and "cannot take the state" in str(error):
                raise
