"""The inputs that a reference takes, as far as they can be inferred from its one example."""

import contextlib
import dataclasses
import functools
import inspect
import math
import re
from typing import Any

import torch

from tritonize.problem.load import Problem
from tritonize.problem.pickling import is_dense
from tritonize.problem.tensors import copied, tensors_in
from tritonize.verify import integers
from tritonize.verify.calls import Call, argument_names, build, inexact, resized, spelled
from tritonize.verify.recipes import VALUES_SAID, Integers, TensorForm, tensor_source, variable
from tritonize.verify.sizes import Slot, Symbol, Values, find_symbols, resolved
from tritonize.verify.state import noting_changes
from tritonize.verify.survey import Survey, TooManyStepsError
from tritonize.verify.trees import leaves, named_leaves, rebuilt
from tritonize.verify.trial import GIVEN, Recipe, Sizes, Trial

_LARGEST_PROBE = 1 << 22
_LARGEST_EXAMPLE_BYTES = 1 << 30
# A reference that loops in Python may run this many ops, or this many times the example's.
_MOST_STEPS, _MOST_GROWTH = 4000, 3
_BEYOND_REACH = 2**62
_DEFAULT_IGNORED = -100
_GEOMETRY = re.compile(r"kernel|stride|padding|dilation|groups|pool_size|window_size")


def _names_ignore_index(target: Any) -> bool:
    """A loss that leaves it at its default, with no such target in the example, does not use it."""
    try:
        source = inspect.getsource(type(target) if isinstance(target, torch.nn.Module) else target)
    except (OSError, TypeError):
        # A class from a file that was run, not imported, has source only through its methods.
        codes = [
            getattr(getattr(target, n, None), "__code__", None) for n in ("__init__", "forward")
        ]
        source = repr([code.co_consts for code in codes if code])
    return "ignore_index" in source


class Space:
    def __init__(self, problem: Problem, device: str = "cpu") -> None:
        self.problem = problem
        self.device = device
        """Where the reference runs at small sizes."""
        pairs = zip(argument_names(problem), problem.example, strict=True)
        self.leaves = [leaf for name, arg in pairs for leaf in named_leaves(arg, name)]
        self.first: dict[int, int] = {}
        """For each tensor argument, the first place at which that same tensor is passed."""
        for index, (_, leaf) in enumerate(self.leaves):
            if isinstance(leaf, torch.Tensor):
                self.first[index] = next(i for i, (_, x) in enumerate(self.leaves) if x is leaf)
        slots = self._slots()
        self.settings = [slot for slot in slots if self._is_setting(slot, slots)]
        """The constructor's arguments that say what is computed, and are no size of the data."""
        self.slots = [slot for slot in slots if slot not in self.settings]
        self.symbols: list[Symbol] = []
        self.forms: dict[int, TensorForm] = {}
        self._surveys: dict[tuple, Survey | None] = {}
        self._loose: set[str] = set()
        self._on_meta = False
        self._most_steps = math.inf
        self._too_long: list[Values] = []
        """The grown sizes of each run that took too many steps."""
        self.special: list[str] = []
        """The keys of `recipes.SPECIAL` that are worth a trial."""

    @property
    def example(self) -> Sizes:
        return tuple(symbol.example for symbol in self.symbols)

    @property
    def can_generate(self) -> bool:
        tensors = [self.leaves[index][1] for index in self.first]
        return all(is_dense(t) or (t.layout == torch.sparse_csr and t.dim() == 2) for t in tensors)

    @property
    def loops(self) -> bool:
        """Whether it has been seen to run more ops, by half, at some sizes than at others."""
        steps = [survey.steps for survey in self._surveys.values() if survey]
        return bool(steps) and max(steps) > 1.5 * min(steps) + 8

    def infer_sizes(self, on_meta: bool) -> None:
        """Meta tensors make any size free to try, but some references need values."""
        self._rules = self._integer_rules()
        self.forms = {i: self._form(i) for i in sorted(set(self.first.values()))}
        self._surveys.clear()
        self._most_steps, self._too_long = math.inf, []
        example = self._survey({}, "meta") if on_meta else None
        self._on_meta = example is not None
        if example:
            self._most_steps = max(_MOST_STEPS, _MOST_GROWTH * example.steps)
        self.symbols = find_symbols(self.slots, self._measure)

    def infer_integers(self, sizes: Sizes) -> bool:
        """False if the reference does not run at these sizes, so that nothing can be learnt."""
        values = resolved(self.symbols, sizes)
        if self._rules and self._survey(values, self.device) is None:
            return False
        state = tensors_in(self._call(values, "meta", args=False).function)
        fixed = [slot.example for slot in self.slots if slot not in values]
        fixed += [size for tensor in state for size in tensor.shape]
        found = {}
        for index, rules in self._rules.items():
            form = self.forms[index]

            def accepts(value: int, index: int = index, form: TensorForm = form) -> bool:
                self.forms[index] = dataclasses.replace(form, integers=Integers(value, value + 1))
                return self._survey(values, "cpu") is not None

            if self.device == "cpu":  # On a GPU a bad index breaks the CUDA context.
                rules = integers.probed(rules, form.dtype, values, fixed, accepts)
            self.forms[index] = form
            found[index] = dataclasses.replace(form, integers=rules)
        self.forms |= found
        return True

    def learn(self, survey: Survey) -> None:
        """Note the values that matter to the reference, from a run on ordinary ones."""
        edges = tuple(sorted({sign * x for x in sorted(survey.edges)[:8] for sign in (1, -1)}))
        for index, form in self.forms.items():
            self.forms[index] = dataclasses.replace(form, edges=edges, ignored=survey.ignored)
        rules = [form.integers for form in self.forms.values() if form.dtype != torch.bool]
        # Beside floats an integer is rarely mere data, and a count, shift or power has a range.
        data = bool(rules) and all(r and r.plain and r.high > 2 for r in rules)
        ranged = self.problem.ranges or any("shift" in op or op == "pow" for op in survey.ops)
        wanted = {
            "edges": bool(edges),
            "halves": "round" in survey.ops,
            "wide": data and self._on_meta and not ranged,
            "ignored": survey.ignored is not None
            and (survey.ignored != _DEFAULT_IGNORED or _names_ignore_index(self.problem.target)),
        }
        self.special = [values for values, tried in wanted.items() if tried]

    def neighbours(self) -> list[tuple[int, int]]:
        """Other values for the bool arguments, and for the int ones that are no size."""
        slots = resolved(self.symbols, self.example)
        sizes = {slot.leaf for slot in slots if not slot.in_constructor}
        scalars = [(i, x) for i, (_, x) in enumerate(self.leaves) if i not in sizes]
        flipped: list[tuple[int, int]] = [(i, not x) for i, x in scalars if type(x) is bool]
        return flipped + [(i, x + step) for step in (-1, 1) for i, x in scalars if type(x) is int]

    def measure(self, sizes: Sizes) -> Survey | None:
        return self._measure(resolved(self.symbols, sizes))

    def elements(self, sizes: Sizes) -> int:
        """The size of the largest tensor, as far as it is known without values."""
        values = resolved(self.symbols, sizes)
        survey = self._measure(values) if self._on_meta else None
        if survey is None and self._takes_too_long(values):
            return _BEYOND_REACH
        given = [math.prod(self._shape(index, values)) for index in self.first]
        scalars = [values.get(slot, slot.example) for slot in self.slots if not given]
        # A constructor may well make its sparse matrix from a dense one.
        widths = {slot.example: size for slot, size in values.items() if slot.in_constructor}
        state = [math.prod(widths.get(n, 1) for n in shape) for shape in self._unsurveyed_state]
        return max([survey.largest if survey else 0, *given, *scalars, *state])

    @functools.cached_property
    def _unsurveyed_state(self) -> list[torch.Size]:
        state = tensors_in(self.problem.reference("meta")) if self.problem.init_args else []
        return [
            tensor.shape for tensor in state if tensor.layout != torch.strided or not self._on_meta
        ]

    def recipe(self, trial: Trial, large: bool = False) -> Recipe:
        recipe = self._recipe(trial, resolved(self.symbols, trial.sizes))
        elements, loose = self.elements(trial.sizes), tuple(sorted(self._loose))
        return dataclasses.replace(recipe, elements=elements, large=large, loose=loose)

    def _slots(self) -> list[Slot]:
        slots = []
        for index, (name, leaf) in enumerate(self.leaves):
            if self.first.get(index) == index:
                slots += [
                    Slot(index, axis, size, f"{name}.shape[{axis}]", axis == leaf.dim() - 1)
                    for axis, size in enumerate(leaf.shape)
                ]
            elif type(leaf) is int:
                slots.append(Slot(index, None, leaf, name, innermost=not self.first))
        for index, (name, leaf) in enumerate(self._init_leaves()):
            if type(leaf) is int:
                slots.append(Slot(index, None, leaf, name, in_constructor=True))
        return [slot for slot in slots if slot.example > 1]

    @staticmethod
    def _is_setting(slot: Slot, slots: list[Slot]) -> bool:
        if not (slot.in_constructor and _GEOMETRY.search(slot.name)):
            return False
        # As many groups as channels is a depthwise convolution, at any number of channels.
        channels = {other.example for other in slots if other.axis == 1}
        return not (slot.name == "groups" and slot.example in channels)

    def _init_leaves(self) -> list[tuple[str, Any]]:
        args = self.problem.init_args
        names = list(inspect.signature(self.problem.target).parameters) if args else []
        names += [f"argument {index}" for index in range(len(names), len(args))]
        pairs = zip(names, args, strict=False)
        return [leaf for name, arg in pairs for leaf in named_leaves(arg, name)]

    def _integer_rules(self) -> dict[int, Integers]:
        tensors = {index: self.leaves[index][1] for index in set(self.first.values())}
        wanted = [i for i, t in tensors.items() if not inexact(t) and t.dtype != torch.bool]
        size = sum(t.numel() * t.itemsize for t in tensors.values() if t.layout == torch.strided)
        real: list[Any] = [None] * len(self.leaves)
        if wanted and size <= _LARGEST_EXAMPLE_BYTES:
            real = leaves(self.problem.inputs("cpu", 0))
        return {
            index: integers.rules_of(
                real[index], self.problem.ranges.get(index), self.slots, self._multiplies_groups
            )
            for index in wanted
            if is_dense(tensors[index])
        }

    def _multiplies_groups(self) -> bool:
        survey, reference = Survey(_MOST_STEPS), self.problem.reference("meta")
        with contextlib.suppress(Exception), self.problem.running("meta"), survey:
            reference(*copied(self.problem.example, "meta"))
        return any("grouped_mm" in op for op in survey.ops)

    def _form(self, index: int) -> TensorForm:
        name, tensor = self.leaves[index]
        shape, axes = tuple(tensor.shape), tuple(range(tensor.dim()))
        if tensor.layout == torch.sparse_csr:
            return TensorForm(name, tensor.dtype, shape, axes, csr=tensor.crow_indices().dtype)
        if not tensor.is_contiguous() and 0 not in tensor.stride():
            axes = tuple(sorted(axes, key=lambda axis: -tensor.stride()[axis]))
        rules = integers.cautious(self._rules[index]) if index in self._rules else None
        return TensorForm(name, tensor.dtype, shape, axes, rules)

    def _shape(self, index: int, values: Values) -> tuple[int, ...]:
        leaf = self.first[index]
        changed = {s.axis: n for s, n in values.items() if s.leaf == leaf and not s.in_constructor}
        return tuple(changed.get(axis, n) for axis, n in enumerate(self.leaves[leaf][1].shape))

    def _measure(self, values: Values) -> Survey | None:
        key = tuple(values.get(slot, slot.example) for slot in self.slots)
        if key not in self._surveys:
            self._surveys[key] = self._survey(values, "meta" if self._on_meta else self.device)
        return self._surveys[key]

    def _survey(self, values: Values, device: str) -> Survey | None:
        try:
            if self._takes_too_long(values) or (device != "meta" and self._too_large(values)):
                return None
            call, most = self._call(values, device), self._most_steps
            with (
                noting_changes(call.function, self._loose),
                self.problem.running(device),
                Survey(most if device == "meta" else math.inf) as survey,
            ):
                call.function(*call.args)
        except TooManyStepsError:
            if grown := {slot: size for slot, size in values.items() if size > slot.example}:
                self._too_long.append(grown)
            return None
        except Exception:
            return None
        return survey

    def _takes_too_long(self, values: Values) -> bool:
        return any(
            all(values.get(slot, slot.example) >= size for slot, size in grown.items())
            for grown in self._too_long
        )

    def _too_large(self, values: Values) -> bool:
        counts = [math.prod(self._shape(index, values)) for index in self.first]
        counts += [values.get(s, s.example) for s in self.slots if s.axis is None]
        if self.problem.init_args:
            state = tensors_in(self._call(values, "meta", args=False).function)
            counts += [tensor.numel() // 16 for tensor in state]
        return max(counts, default=0) > _LARGEST_PROBE

    def _call(self, values: Values, device: str, args: bool = True) -> Call:
        recipe = self._recipe(Trial((), "uniform"), values)
        if args:
            return build(self.problem, recipe, device)
        return Call(resized(self.problem, recipe).reference(device), (), [])

    def _recipe(self, trial: Trial, values: Values) -> Recipe:
        if trial.values in GIVEN:
            return Recipe(trial, "", "", {}, {}, None, self._described(trial, {}, {}), 0)
        fills, views = [], []
        for place, (index, form) in enumerate(self.forms.items()):
            chosen = trial.only in (None, place)
            layout = trial.layout if chosen else "example"
            kind = trial.values if chosen or trial.layout != "example" else "uniform"
            shape = self._shape(index, values)
            fill, view = tensor_source(form, shape, kind, layout, place, values)
            fills.append(fill)
            views.append(view)
        scalars: dict[int, Any] = {
            slot.leaf: size
            for slot, size in values.items()
            if slot.axis is None and not slot.in_constructor
        }
        if trial.other_scalars and trial.scalar:
            scalars[trial.scalar[0]] = trial.scalar[1]
        elif trial.other_scalars and not trial.setting:
            floats = ((i, x) for i, (_, x) in enumerate(self.leaves) if type(x) is float)
            scalars |= {index: 0.7 * value for index, value in floats}
        widths = {s.leaf: n for s, n in values.items() if s.in_constructor and n != s.example}
        widths |= [trial.setting] if trial.setting else []
        flat = [widths.get(i, leaf) for i, leaf in enumerate(leaves(self.problem.init_args))]
        return Recipe(
            trial,
            "\n".join(fills),
            "\n".join(filter(None, views)),
            {index: variable(self.leaves[first][0]) for index, first in self.first.items()},
            scalars,
            rebuilt(self.problem.init_args, flat) if widths else None,
            self._described(trial, values, scalars),
            elements=0,
        )

    @functools.cached_property
    def _other_mode(self) -> str:
        return "eval" if getattr(self.problem.reference("meta"), "training", True) else "train"

    def _described(self, trial: Trial, values: Values, scalars: dict[int, Any]) -> str:
        mode = [f"after {self._other_mode}()"] if trial.other_mode else []
        if trial.values == "make_inputs":
            return ", ".join([f"make_inputs({trial.seed})", *mode])
        parts = []
        for index, (name, leaf) in enumerate(self.leaves):
            if index in self.first:
                parts.append(f"{name} {spelled(leaf.dtype, self._shape(index, values))}")
            elif index in scalars:
                value = scalars[index]
                parts.append(f"{name}={value}" if type(value) is bool else f"{name}={value:g}")
        parts = parts[:6] + ["..."] * (len(parts) > 6)
        parts += [f"{s.name}={n}" for s, n in values.items() if s.in_constructor]
        if trial.setting:
            parts.append(f"{self._init_leaves()[trial.setting[0]][0]}={trial.setting[1]}")
        unusual = [trial.layout] * (trial.layout != "example")
        unusual += [VALUES_SAID[trial.values]] * bool(self.first)
        if trial.only is not None:
            unusual[0] += f" ({list(self.forms.values())[trial.only].name} only)"
        parts += unusual + mode
        return ", ".join([*parts, f"seed {trial.seed}"])
