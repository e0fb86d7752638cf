"""The function that the user calls: its checks, its two paths, and the shape of its result."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from tritonize.compat.fake import obeys_autocast
from tritonize.compiler.emit import host
from tritonize.compiler.emit.host import literal, viewed
from tritonize.compiler.emit.text import indented, tidy, tuple_of, without_unused
from tritonize.compiler.expr import HALVES, Buffer
from tritonize.compiler.plan import Plan, Ref, TorchCall
from tritonize.graph.names import Names
from tritonize.graph.nodes import Assumption, Output, Value, leaves


@dataclass
class Interface:
    """Prints `name(...)`, which checks and dispatches, and `run_name(...)`, which does the work."""

    plan: Plan
    names: Names
    link: Callable[[str], str]
    stem: str
    records: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The named tuples that the result holds."""

    def __post_init__(self) -> None:
        plan, graph = self.plan, self.plan.graph
        self.paths = {plan.inputs[i.value]: i.path for i in graph.inputs if i.value in plan.inputs}
        self.scalars = [item for item in graph.inputs if item.value not in plan.inputs]
        self.run, self.traced = (self.names.fresh(f"{x}_{self.stem}") for x in ("run", "traced"))
        self.device = self.names.fresh("device")
        # A number that only the caller gets is read outside `run`, which then never waits.
        self.items: list[TorchCall] = []
        while plan.steps and _is_item(plan.steps[-1]):
            self.items.insert(0, plan.steps.pop())  # type: ignore[arg-type]
        inner = [step for step in plan.steps if _is_item(step)]
        wanted = {s for x in leaves(graph.result) for s in getattr(x, "free_symbols", ())}
        self.items[:0] = [step for step in inner if step.results[0] in wanted]  # type: ignore
        self.returned: dict[Any, Ref] = {**plan.outputs, **{i: i.args["self"] for i in self.items}}
        for item in self.items:
            plan.outputs[item.node.args["self"]] = item.args["self"]
        self.returned = {
            key: ref for key, ref in self.returned.items() if ref.buffer not in self.paths
        }

    @property
    def depends_on_autocast(self) -> bool:
        graph = self.plan.graph
        return bool(graph.autocast or self.plan.torch_ops) or any(
            node.op and obeys_autocast(node.op) and any(map(_is_half, leaves(node.args)))
            for node in graph.nodes
        )

    def _first_device(self, names: dict[Buffer, str]) -> str:
        first = next(iter(names.values()), None)
        return f"{first}.device" if first else f"{self.link('default_device')}()"

    def _parameters(self) -> list[tuple[str, str, str]]:
        """For each parameter of `run`: its type in a schema, its name, and what the caller passes."""
        given = [("Tensor", buffer.name, path) for buffer, path in self.paths.items()]
        if seeds := self.plan.seeds:
            given.append(("Tensor", seeds.name, seeds.name))
        kinds = {True: "SymInt", None: "Scalar", False: "Scalar"}
        return given + [(kinds[i.value.is_integer], i.name, i.path) for i in self.scalars]

    def inner(self, steps: list[str]) -> str:
        plan, own = self.plan, {buffer: buffer.name for buffer in self.paths}
        if plan.graph.autocast and plan.torch_ops:
            steps = [f"with torch.autocast({self.device}.type, enabled=False):", *indented(steps)]
        lines = [*steps, tidy(f"return {tuple_of(map(literal, self.returned.values()))}")]
        device = self._first_device(own or ({plan.seeds: plan.seeds.name} if plan.seeds else {}))
        lines = [*map(self._writable, plan.updates.values()), f"{self.device} = {device}", *lines]
        lines = [*host.size_definitions(plan, lines, own), *lines]
        launch = self.link("launch")
        formals = [*(name for _, name, _ in self._parameters()), f"{launch}={launch}"]
        header = f"def {self.run}({', '.join(formals)}):"
        return "\n".join([header, *indented(without_unused(lines, [self.device]))])

    def _writable(self, target: Ref) -> str:
        arguments = [repr(self.paths[target.buffer]), literal(target)]
        arguments += [f"{b.name}={b.name}" for b in self.paths if b is not target.buffer]
        return tidy(f"{self.link('check_writable')}({', '.join(arguments)})")

    def operator(self, digest: str) -> str:
        """The statement that makes `run` known to autograd and torch.compile."""
        graph, buffers = self.plan.graph, list(self.paths)
        schema = (
            f"({', '.join(f'{kind} {name}' for kind, name, _ in self._parameters())}) -> Tensor[]"
        )
        tracked = {
            o.base for o in leaves(graph.result) if isinstance(o, Output) and o.differentiable
        }
        flows = [key in tracked for key in self.returned] + [
            m.differentiable for m in graph.mutations
        ]
        options = {
            "written": tuple(buffers.index(self.plan.inputs[m.target]) for m in graph.mutations),
            "detached": tuple(k for k, flow in enumerate(flows) if not flow),
        }
        keywords = "".join(f", {name}={value}" for name, value in options.items() if value)
        arguments = f'{self.run}, "{self.run}_{digest}", "{schema}"{keywords}'
        return f"{self.traced} = {self.link('traceable')}({arguments})"

    def outer(self, header: str) -> list[str]:
        body = self._call()
        body = [*host.size_definitions(self.plan, body, self.paths), *body]
        return [header, *indented([*self._checks(), *body])]

    def _checks(self) -> list[str]:
        graph, first = self.plan.graph, next(iter(self.paths.values()), None)
        # Containers and scalars are checked before anything looks inside them.
        lines = [line for item in graph.assumptions if not item.found for line in _refusal(item)]
        for buffer, path in self.paths.items():
            beside = f", beside={first}" * (path != first)
            arguments = f"{path!r}, {path}, {buffer.dtype}, {len(buffer.shape)}{beside}"
            lines.append(f"{self.link('check_tensor')}({arguments})")
        lines += [line for item in graph.assumptions if item.found for line in _refusal(item)]
        if self.depends_on_autocast:
            device = self._first_device(self.paths)
            lines.append(f"{self.link('check_autocast')}({device}, {graph.autocast})")
        return lines

    def _call(self) -> list[str]:
        plan, lines = self.plan, []
        outputs = [item for item in leaves(plan.graph.result) if isinstance(item, Output)]
        if plan.seeds:
            options = f"{literal(plan.seeds.shape)}, device={self._first_device(self.paths)}"
            lines.append(tidy(f"{plan.seeds.name} = torch.randint(2**62, {options})"))
        local = {key: self._local(key, ref) for key, ref in self.returned.items()}
        if plan.steps or plan.updates:
            run = self.names.fresh("run")
            tensors = ", ".join([*self.paths.values(), *([plan.seeds.name] if plan.seeds else [])])
            lines.append(
                f"{run} = {self.run} if {self.link('is_plain')}({tensors}) else {self.traced}"
            )
            call = f"{run}({', '.join(passed for _, _, passed in self._parameters())})"
            lines.append(f"{tuple_of(local.values())} = {call}" if local else call)
        for item in self.items:
            ref = item.args["self"]
            tensor = local.get(item) or viewed(self.paths[ref.buffer], ref.views)
            lines.append(tidy(f"{item.results[0]} = {tensor}.item()"))

        def source(output: Output) -> str:
            base = local.get(output.base) or self.paths[plan.inputs[output.base]]
            if twin := output.unless_contiguous:
                same = Output(twin.base, twin.views[:-1])
                base = f"({source(twin)} if {source(same)}.is_contiguous() else {base})"
            return viewed(base, output.views)

        texts = {output: source(output) for output in outputs}
        for output, uses in Counter(outputs).items():
            if uses > 1 and not texts[output].isidentifier():
                name = self.names.fresh("view")
                lines.append(tidy(f"{name} = {texts[output]}"))
                texts[output] = name
        result = self._tree(plan.graph.result, texts)
        used = host.names_in([*lines, result])
        renamed = [
            f"{i.name} = {i.path}" for i in self.scalars if i.name != i.path and i.name in used
        ]
        return [*renamed, *lines, tidy(f"return {result}")]

    def _local(self, key: Any, ref: Ref) -> str:
        first = next(k for k, other in self.returned.items() if other.buffer is ref.buffer)
        return ref.buffer.name if first is key else self.names.fresh(ref.buffer.name)

    def _tree(self, item: Any, texts: dict[Output, str]) -> str:
        if isinstance(item, dict):
            pairs = (f"{key!r}: {self._tree(part, texts)}" for key, part in item.items())
            return f"{{{', '.join(pairs)}}}"
        if not isinstance(item, list | tuple):
            return texts[item] if isinstance(item, Output) else literal(item)
        parts, kind = [self._tree(part, texts) for part in item], type(item)
        if kind.__module__ == "torch.return_types":
            return f"torch.return_types.{kind.__name__}({tuple_of(parts)})"
        if fields := getattr(item, "_fields", None):
            self.records[kind.__name__] = fields
            return f"{kind.__name__}({', '.join(parts)})"
        return f"[{', '.join(parts)}]" if isinstance(item, list) else tuple_of(parts)


def _is_item(step: Any) -> bool:
    return isinstance(step, TorchCall) and isinstance(step.results[0], sympy.Symbol)


def _is_half(item: Any) -> bool:
    return isinstance(item, Value) and item.dtype in HALVES


def _refusal(assumption: Assumption) -> list[str]:
    message = repr(assumption.statement)
    if assumption.found:
        shown = ", ".join(f"{{{path}}}" for path in assumption.found)
        text = f"{assumption.statement.replace('{', '{{').replace('}', '}}')}; got {shown}"
        # A path with quotes in it cannot stand inside an f-string before Python 3.12.
        message = message if set("'\"\\") & set(shown) else f"f{text!r}"
    error = "TypeError" if assumption.broken.startswith("not isinstance") else "ValueError"
    return [f"if {assumption.broken}:", f"    raise {error}({message})"]


def signature_text(signature: inspect.Signature, method: bool) -> str:
    """The reference's parameters, without annotations."""

    class Shown(str):
        __repr__ = str.__str__

    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if default is not parameter.empty:
            default = Shown(
                repr(str(default)) if isinstance(default, torch.device) else literal(default)
            )
        return parameter.replace(annotation=parameter.empty, default=default)

    text = str(inspect.Signature([plain(parameter) for parameter in signature.parameters.values()]))
    return f"(self, {text[1:]}".replace(", )", ")") if method else text
