"""The function that the user calls, the one that does the work, and the operator between them."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tritonize.compat.fake import is_composite, obeys_autocast
from tritonize.compiler.emit import host
from tritonize.compiler.emit.host import literal, viewed
from tritonize.compiler.emit.library import replaceable, with_stand_ins
from tritonize.compiler.emit.skeleton import Printed
from tritonize.compiler.emit.text import (
    indented,
    names_in,
    returning,
    string,
    tidy,
    tuple_of,
    unbracketed,
    without_unused,
)
from tritonize.compiler.plan import Kernel, Plan, Ref, TorchCall
from tritonize.graph.arguments import Guarded, Hooks
from tritonize.graph.nodes import Assumption, Output, Value, leaves
from tritonize.graph.phrasing import late_statement
from tritonize.graph.redundancy import essential
from tritonize.graph.sizes import Size
from tritonize.problem.tensors import HALVES

_MOST_ARGUMENTS = 64  # of an operator
_MOST_UPDATES = 16  # that are each compared with every input
_FLAGS = {"matmul": "torch.backends.cuda", "conv": "torch.backends.cudnn"}


class Interface:
    """`name(...)` checks and dispatches; `run_name(...)` takes tensors and returns new ones.

    Where the caller is `guarded`, it has checked types, modes and fixed sizes, and is no tracer.
    """

    def __init__(
        self,
        plan: Plan,
        printed: Mapping[Kernel, list[Printed]],
        link: Callable[[str], str],
        stem: str,
        guarded: bool = False,
    ) -> None:
        self.guarded = guarded
        self.plan, self.graph, self.link = plan, plan.graph, link
        fresh = self.graph.names.fresh
        self.run, self.traced = fresh(f"run_{stem}"), fresh(f"traced_{stem}")
        self.chosen: str | None = None
        """The caller's variable for whichever of the two it calls."""
        self.paths = {
            plan.inputs[i.value]: i.path for i in self.graph.inputs if i.value in plan.inputs
        }
        self.scalars = [item for item in self.graph.inputs if item.value not in plan.inputs]
        self.tensors = [buffer.name for buffer in [*self.paths, *filter(None, [plan.seeds])]]
        self.records: dict[str, tuple[str, ...]] = {}
        """The named tuples that the result holds."""
        self.returned: dict[Any, Ref] = {**plan.outputs, **plan.items}
        self.work = self._work(printed, fresh("device")) if plan.steps or plan.updates else []
        used = names_in(self.work)
        self.passed = dict.fromkeys(self.tensors, "Tensor") | {
            item.name: "SymInt" if item.value.is_integer else "Scalar"
            for item in self.scalars
            if item.name in used
        }
        if len(self.passed) > _MOST_ARGUMENTS:  # They travel in lists, one for each kind.
            self.passed = dict(sorted(self.passed.items(), key=lambda x: x[1], reverse=True))
        self.sparse = {buffer for value, buffer in plan.inputs.items() if value.is_sparse}

    @functools.cached_property
    def assumptions(self) -> list[Assumption]:
        """Chosen here and not in capture, since a plan adds its own."""
        return essential(self.graph.assumptions)

    @property
    def depends_on_autocast(self) -> bool:
        nodes = [step.node for step in self.plan.steps if isinstance(step, TorchCall)]
        ops = [node.op for node in nodes if not self.plan.only_views(node)]
        calls = [op for op in ops if op and (obeys_autocast(op) or is_composite(op))]
        return bool(self.graph.autocast or calls or self.plan.routes) or any(
            node.op and obeys_autocast(node.op) and any(map(_is_half, leaves(node.args)))
            for node in self.graph.nodes
        )

    def _device(self, tensors: list[str]) -> str:
        return f"{tensors[0]}.device" if tensors else f"{self.link('default_device')}()"

    def _work(self, printed: Mapping[Kernel, list[Printed]], device: str) -> list[str]:
        plan, steps = self.plan, host.steps(self.plan, printed, device, self.link)
        if self.graph.autocast and plan.torch_ops:
            steps = [f"with torch.autocast({device}.type, enabled=False):", *indented(steps)]
        lines = [
            *(() if self.guarded else self._checks_in_work()),
            f"{device} = {self._device(self.tensors)}",
            *steps,
            returning(tuple_of(map(literal, self.returned.values()))),
        ]
        lines = without_unused(lines, [device])
        return [*host.size_definitions(plan, lines), *lines]

    def _checks_in_work(self) -> Iterator[str]:
        plan = self.plan
        yield from (f"{self.link('check_tf32')}({_FLAGS[kind]}, {kind!r})" for kind in plan.tf32)
        is_long = len(plan.updates) > _MOST_UPDATES
        yield from (self._writable(target, alone=is_long) for target in plan.updates.values())
        yield from self._apart() if is_long else ()

    def _apart(self) -> Iterator[str]:
        written = dict.fromkeys(ref.buffer for ref in self.plan.updates.values())
        dense = [buffer for value, buffer in self.plan.inputs.items() if not value.is_sparse]
        names = [buffer.name for buffer in written | dict.fromkeys(dense)]
        if written and names[1:]:
            arguments = [string(" ".join(names)), str(len(written)), *names]
            yield f"{self.link('check_apart')}({', '.join(arguments)})"

    def _writable(self, target: Ref, alone: bool) -> str:
        arguments = [repr(self.paths[target.buffer]), literal(target)]
        dense = [buffer for value, buffer in self.plan.inputs.items() if not value.is_sparse]
        arguments += [f"{b.name}={b.name}" for b in dense if b is not target.buffer and not alone]
        return tidy(f"{self.link('check_writable')}({', '.join(arguments)})")

    def inner(self) -> str:
        options = [] if self.guarded else replaceable(self.plan, self.link)
        header = f"def {self.run}({', '.join([*self.passed, *options])}):"
        return "\n".join([header, *indented(self.work)])

    def operator(self, digest: str) -> str:
        """The statement that makes `run` known to autograd and torch.compile."""
        formals = ", ".join(f"{kind} {name}" for name, kind in self.passed.items())
        outputs = [item for item in leaves(self.graph.result) if isinstance(item, Output)]
        tracked = {output.base for output in outputs if output.differentiable}
        mutations, buffers = self.graph.mutations, list(self.paths)
        flows = [key in tracked for key in self.returned] + [m.differentiable for m in mutations]
        is_long = len(self.passed) > _MOST_ARGUMENTS
        options = {
            "int_count": list(self.passed.values()).count("SymInt") * is_long,
            "written": tuple(buffers.index(self.plan.inputs[m.target]) for m in mutations),
            "detached": tuple(k for k, flow in enumerate(flows) if not flow),
        }
        keywords = "".join(f", {name}={value}" for name, value in options.items() if value)
        arguments = f'{with_stand_ins(self.run, self.plan, self.link)}, "{self.run}_{digest}"'
        if is_long:
            return f"{self.traced} = {self.link('traceable_list')}({arguments}{keywords})"
        arguments += f", {string(f'({formals}) -> Tensor[]')}"
        return f"{self.traced} = {self.link('traceable')}({arguments}{keywords})"

    def domain(self) -> list[str]:
        """What the file takes, as lines for its docstring."""
        lines = []
        for buffer, path in self.paths.items():
            dtype, rank = str(buffer.dtype).removeprefix("torch."), len(buffer.shape)
            layout = "CSR with int32 or int64 indices" if buffer in self.sparse else "any strides"
            lines.append(f"{path}: {dtype}, {rank} dimension{'s' * (rank != 1)}, {layout}.")
        lines += dict.fromkeys(f"{item.statement}." for item in self.assumptions)
        lines += dict.fromkeys(f"{late_statement(item)}." for item in self.graph.late)
        for buffer in dict.fromkeys(ref.buffer for ref in self.plan.updates.values()):
            lines.append(f"{self.paths[buffer]} is updated in place, and must overlap no input.")
        lines += [f"{path} is replaced at each call." for path in self.graph.assigned]
        lines += [
            f'{_FLAGS[kind]}.{kind}.fp32_precision must be "tf32".' for kind in self.plan.tf32
        ]
        if self.depends_on_autocast:
            lines.append(f"Autocast must be {self.graph.autocast or 'off'}.")
        return lines

    def outer(self, header: str) -> list[str]:
        body = self.call(self.graph.result)
        checks = self._unguarded_checks() if self.guarded else self._checks()
        return [
            header,
            *indented([*checks, *host.size_definitions(self.plan, body), *body]),
        ]

    def _unguarded_checks(self) -> Iterator[str]:
        yield from (f"{i.name} = {i.path}" for i in self.graph.inputs if i.name != i.path)
        flags = [f"{_FLAGS[kind]}.{kind}.fp32_precision" for kind in self.plan.tf32]
        modes = [Assumption(f"{flag} != 'tf32'", f"{flag} must be tf32") for flag in flags]
        for item in [*self.assumptions, *modes]:
            if not isinstance(item, Guarded):
                yield from _refusal(item, self.link("AssumptionError"))
        yield from self._apart()

    def _checks(self) -> Iterator[str]:
        assumptions = self.assumptions
        for first in (item for item in assumptions if not item.found):
            yield from [self._hooks(first)] if isinstance(first, Hooks) else _refusal(first)
        yield from (f"{i.name} = {i.path}" for i in self.graph.inputs if i.name != i.path)
        hidden = {"int", "float"} & {item.path for item in self.graph.inputs}
        for item in self.scalars:
            kind, noun = self._number_type(item.value)
            kind = " ".join("builtins." * (word in hidden) + word for word in kind.split())
            yield f"if not isinstance({item.name}, {kind}):"
            yield f"    raise TypeError({f'{item.path} must be {noun}'!r})"
        for k, (buffer, path) in enumerate(self.paths.items()):
            arguments = f"{path!r}, {buffer.name}, {buffer.dtype}, {len(buffer.shape)}"
            beside = f", beside={self.tensors[0]}" if k else ""
            check = self.link("check_csr" if buffer in self.sparse else "check_tensor")
            yield f"{check}({arguments}{beside})"
        yield from (line for item in assumptions if item.found for line in _refusal(item))
        if self.depends_on_autocast:
            device = self._device(self.tensors[: len(self.paths)])
            yield f"{self.link('check_autocast')}({device}, {self.graph.autocast})"

    def _hooks(self, hooks: Hooks) -> str:
        expected = f", expected={hooks.count}" * bool(hooks.count)
        return f"{self.link('check_hooks')}({hooks.path!r}, {hooks.path}{expected})"

    def _number_type(self, symbol: Size) -> tuple[str, str]:
        """An int may stand for a float, except where it would leave an integer tensor integer."""
        if symbol.is_integer:
            return "int", "an int"
        for node in self.graph.nodes:
            args = list(leaves(node.args))
            floats = [x for x in args if isinstance(x, Value) and x.dtype.is_floating_point]
            if not floats and any(symbol in getattr(x, "free_symbols", ()) for x in args):
                return "float", "a float"
        return "int | float", "a number"

    @functools.cached_property
    def locals(self) -> dict[Any, str]:
        """The caller's variable for each input and each thing that the work returns."""
        local: dict[Any, str] = {value: buffer.name for value, buffer in self.plan.inputs.items()}
        taken = set(local.values())
        for key, ref in self.returned.items():
            name = ref.buffer.name
            local[key] = self.graph.names.fresh(name) if name in taken else name
            taken.add(name)
        return local

    def _dispatch(self, local: Mapping[Any, str]) -> list[str]:
        targets = unbracketed(local[key] for key in self.returned) + " = "
        if self.guarded:
            return [f"{targets * bool(self.returned)}{self.run}({', '.join(self.passed)})"]
        run = self.chosen = self.chosen or self.graph.names.fresh("run")
        is_plain = f"{self.link('is_plain')}({', '.join(self.tensors)})"
        return [
            f"{run} = {self.run} if {is_plain} else {self.traced}",
            f"{targets * bool(self.returned)}{run}({', '.join(self.passed)})",
        ]

    def call(self, result: Any) -> list[str]:
        """The statements that do the work and return `result`, which holds Outputs."""
        plan, local, fresh, lines = self.plan, self.locals, self.graph.names.fresh, []

        def source(output: Output) -> str:
            return viewed(local[output.base], output.views)

        def is_uncopied(twin: Output) -> str:
            *views, last = twin.views
            return f"{viewed(local[twin.base], views)}.is_contiguous({host.memory_format(last)})"

        outputs = Counter(item for item in leaves(result) if isinstance(item, Output))
        texts = {output: source(output) for output in outputs}
        for output in outputs:
            if (twin := output.unless_contiguous) and output is result and not plan.updates:
                lines += [
                    tidy(f"if {is_uncopied(twin)}: return {viewed(source(twin), output.views)}")
                ]
            elif twin:
                chosen = f"({source(twin)} if {is_uncopied(twin)} else {local[output.base]})"
                texts[output] = viewed(chosen, output.views)
        if plan.seeds:
            options = f"{literal(plan.seeds.shape)}, device={self._device(self.tensors[:-1])}"
            lines.append(tidy(f"{plan.seeds.name} = torch.randint(2**62, {options})"))
        if self.work:
            lines += self._dispatch(local)
        for symbol in plan.items:
            lines.append(tidy(f"{symbol} = {local[symbol]}.item()"))
        for output, uses in outputs.items():
            if uses > 1 and not texts[output].isidentifier():
                name = fresh("view")
                lines.append(tidy(f"{name} = {texts[output]}"))
                texts[output] = name
        if self.graph.assigned:
            result, *kept = result
            pairs = zip(self.graph.assigned, kept, strict=True)
            lines += [tidy(f"{path} = {texts[output]}") for path, output in pairs]
        if result is None and lines:
            return lines
        return [*lines, returning(self._tree(result, texts))]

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


def _is_half(item: Any) -> bool:
    return isinstance(item, Value) and item.dtype in HALVES


def _refusal(assumption: Assumption, error: str = "ValueError") -> list[str]:
    found = [f"{' and' if k else '; got'} {{{code}}}" for k, code in enumerate(assumption.found)]
    pieces = (f'f"{"".join(found[k : k + 2])}"' for k in range(0, len(found), 2))
    message = " ".join([string(assumption.statement), *pieces])
    return [f"if {assumption.broken}:", f"    raise {error}({message})"]


def signature_text(signature: inspect.Signature, method: bool) -> str:
    """The reference's parameters, without annotations."""

    class Shown(str):
        __repr__ = str.__str__

    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if default is not parameter.empty:
            default = Shown(literal(default, device=repr(str(default))))
        return parameter.replace(annotation=parameter.empty, default=default)

    text = str(inspect.Signature([plain(parameter) for parameter in signature.parameters.values()]))
    return f"(self, {text[1:]}".replace(", )", ")") if method else text


def passed_on(signature: inspect.Signature) -> str:
    """The arguments with which to call another function of the same signature."""
    kind = inspect.Parameter
    forms: dict[Any, str] = {
        kind.VAR_POSITIONAL: "*{}",
        kind.KEYWORD_ONLY: "{0}={0}",
        kind.VAR_KEYWORD: "**{}",
    }
    return ", ".join(forms.get(x.kind, "{}").format(x.name) for x in signature.parameters.values())
