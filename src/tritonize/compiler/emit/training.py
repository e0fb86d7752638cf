"""The `autograd.Function` that joins a forward pass to its backward pass."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import sympy

from tritonize.compiler.emit import host
from tritonize.compiler.emit.interface import Interface
from tritonize.compiler.emit.skeleton import Printed
from tritonize.compiler.emit.text import indented, returning, tidy, tuple_of, unbracketed
from tritonize.compiler.plan import Kernel
from tritonize.compiler.training.passes import Passes
from tritonize.graph.nodes import Output, View, leaves


class TrainingInterface(Interface):
    """The user's function calls `Function.apply` where a forward-only one calls its work."""

    def __init__(
        self,
        passes: Passes,
        printed: Mapping[Kernel, list[Printed]],
        link: Callable[[str], str],
        stems: tuple[str, str],
        guarded: bool = False,
    ) -> None:
        super().__init__(passes.forward, printed, link, stems[0], guarded)
        assert passes.backward and self.graph.backward
        self.saved, self.joint = passes.saved, self.graph.backward
        self.second = Interface(passes.backward, printed, link, stems[1], guarded)
        if passes.backward.torch_ops and not self.graph.autocast:
            self.second.work = _without_autocast(self.second)
        self.function = self.graph.names.fresh(stems[0].title().replace("_", "") + "Function")
        outputs = [x for x in leaves(self.graph.result) if isinstance(x, Output)]
        shown = {output.base for output in outputs} | self.plan.items.keys()
        self.shown = [key for key in self.returned if key in shown]
        """What the function returns. The rest is only saved."""
        self.numbers = [x.name for x in self.second.scalars]
        own = [item.name for item in self.scalars]
        self.arguments = [
            *self.passed,
            *(x for x in self.numbers if x in own and x not in self.passed),
        ]

    def _dispatch(self, local: Mapping[object, str]) -> list[str]:
        targets = unbracketed(local[key] for key in self.shown) + " = "
        # Dynamo refuses a Function that is given one tensor twice.
        repeats = {item.name for item in self.graph.inputs if item.repeats}
        given = [f"{name}.view_as({name})" if name in repeats else name for name in self.arguments]
        return [f"{targets * bool(self.shown)}{self.function}.apply({', '.join(given)})"]

    def definition(self) -> str:
        context = self.graph.names.fresh("ctx")
        methods = [*self._forward(context), "", *self._backward(context)]
        return "\n".join([f"class {self.function}(torch.autograd.Function):", *indented(methods)])

    def _forward(self, context: str) -> list[str]:
        local = self.locals
        lines = super()._dispatch(local)
        lines += [f"{context}.save_for_backward({', '.join(local[x] for x in self.saved)})"]
        lines += [f"{context}.numbers = {tuple_of(self.numbers)}"] * bool(self.numbers)
        if fixed := [local[key] for key in self.shown if key not in self.joint.cotangents]:
            lines.append(f"{context}.mark_non_differentiable({', '.join(fixed)})")
        if self.guarded:
            lines += self._allow_missing(context)
        # Autograd forbids the caller to write to a view that was made in here.
        results = [local[x] + ".detach()" * bool(self.returned[x].views) for x in self.shown]
        lines.append(returning(tuple_of(results)))
        header = f"def forward({', '.join([context, *self.arguments])}):"
        return [
            "@staticmethod",
            header,
            *indented([*host.size_definitions(self.plan, lines), *lines]),
        ]

    def _allow_missing(self, context: str) -> list[str]:
        """Between stretches, autograd may run a backward pass that no gradient has reached."""
        lines = [f"{context}.set_materialize_grads(False)"]
        results = [self.locals[key] for key in self.joint.cotangents]
        if results[1:]:
            lines.append(f"{context}.shapes = {tuple_of(f'{x}.shape' for x in results)}")
            lines.append(f"{context}.device = {results[0]}.device")
        return lines

    def _fill_missing(self, context: str) -> list[str]:
        """With no gradient at all it gives none: zeros could come out as NaN."""
        given = {self.second.locals[x]: x.dtype for x in self.joint.cotangents.values()}
        if not given:
            return []
        missing = " and ".join(f"{name} is None" for name in given)
        lines = [f"if {missing}: return (None,) * {len(self.arguments)}"]
        for k, (name, dtype) in enumerate(given.items() if len(given) > 1 else ()):
            zeros = f"torch.zeros({context}.shapes[{k}], dtype={dtype}, device={context}.device)"
            lines.append(f"if {name} is None: {name} = {zeros}")
        return lines

    def _backward(self, context: str) -> list[str]:
        second, names = self.second, self.second.locals
        cotangents = [self.joint.cotangents.get(key) for key in self.shown]
        formals = [names[x] if x else self.graph.names.fresh("_unused") for x in cotangents]
        values = {buffer.name: value for value, buffer in self.plan.inputs.items()}
        updated = {mutation.target for mutation in self.graph.mutations}
        frozen = {
            k: self.paths[self.plan.inputs[value]]
            for k, value in enumerate(map(values.get, self.arguments))
            if value and value.dtype.is_floating_point
            if value not in self.joint.gradients and value not in updated
        }
        lines = self._fill_missing(context) if self.guarded else []
        lines += [f"{self.link('check_backward')}({context}{f', {frozen}' * bool(frozen)})"]
        lines += [f"{names[x]} = {self.link('in_memory')}({names[x]})" for x in cotangents if x]
        if self.saved:
            lines.append(
                tidy(f"{tuple_of(names[x] for x in self.saved)} = {context}.saved_tensors")
            )
        lines += [tidy(f"{tuple_of(self.numbers)} = {context}.numbers")] * bool(self.numbers)
        gradients = {
            buffer.name: self.joint.gradients.get(x) for x, buffer in self.plan.inputs.items()
        }
        second.chosen = self.chosen
        body = second.call(_unshared(map(gradients.get, self.arguments)))
        lines += [*host.size_definitions(second.plan, body), *body]
        return [
            "@staticmethod",
            f"def backward({', '.join([context, *formals])}):",
            *indented(lines),
        ]

    def domain(self) -> list[str]:
        wanted = [
            path
            for x, buffer in self.plan.inputs.items()
            if x in self.joint.gradients
            for path in [self.paths[buffer]]
        ]
        return [
            *super().domain(),
            f"Gradients reach {', '.join(wanted) or 'nothing'}.",
            "Any other gradient, and a second derivative, raises.",
        ]


def _without_autocast(backward: Interface) -> list[str]:
    """`backward()` may be called under an autocast that the forward pass was outside of."""
    # Launches are also recorded on the meta device, which autocast refuses.
    kind = f'"cuda" if {backward.tensors[-1]}.is_cuda else "cpu"'
    return [f"with torch.autocast({kind}, enabled=False):", *indented(backward.work)]


def _unshared(gradients: Iterable[Output | None]) -> tuple[Output | None, ...]:
    """Autograd keeps a view as a leaf's `.grad` and adds to it in place, so none may overlap.

    One tensor that is returned twice needs no copy, as autograd sees that it is shared.
    """
    listed, kept, copies = list(gradients), list[Output](), dict[Output | None, Output]()
    for gradient in dict.fromkeys(filter(None, listed)):
        if not any(_may_overlap(gradient, other) for other in kept):
            kept.append(gradient)
            continue
        views = list(gradient.views)
        first_expand = next((k for k, x in enumerate(views) if x.kind == "expand"), len(views))
        views.insert(first_expand, View("clone", ()))
        copies[gradient] = dataclasses.replace(gradient, views=tuple(views))
    return tuple(copies.get(gradient, gradient) for gradient in listed)


def _may_overlap(a: Output, b: Output) -> bool:
    """The parts of the gradient of a `cat` or a `stack` do not."""
    if a.base is not b.base or not (a.views or b.views):
        return False
    for x, y in zip(a.views, b.views, strict=False):
        if x.kind == "expand":
            break
        if x != y:
            is_along_one = {x.kind, y.kind} <= {"slice", "select"} and x.args[0] == y.args[0]
            return not (is_along_one and (_ends_before(x, y) or _ends_before(y, x)))
    return True


def _ends_before(first: View, second: View) -> bool:
    _, start, *rest = first.args
    length, step = rest or (1, 1)
    return bool(sympy.sympify(second.args[1] - start - length * step).is_nonnegative)
