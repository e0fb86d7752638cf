"""How many small automatic edits of right kernels does the checker catch? And allclose(1e-2)?

    python benchmarks/mutation.py [KERNEL...]

Every edit of every kernel in tests/verify/zoo is checked, in Triton's interpreter. An edit that
passes is then run beside the original on random sizes, layouts and values, which the checker's
plan and tolerance have no part in choosing or judging. If the two ever differ, it was missed.
"""

import argparse
import ast
import collections
import copy
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from tritonize.compat.triton_autotune import configured
from tritonize.launches.interpreter import OverBudget, mend, scheduled
from tritonize.problem.spec import CandidateSpec, ProblemSpec
from tritonize.problem.tensors import tensors_in
from tritonize.verify import calls
from tritonize.verify.candidates import Loaded
from tritonize.verify.checker import Checker
from tritonize.verify.guards import Guards, Watch
from tritonize.verify.judge import Judge
from tritonize.verify.recipes import FLOATS, LAYOUTS
from tritonize.verify.trial import Trial
from tritonize.worker import Worker, WorkerError
from tritonize.worker.remote import Remote

ZOO = Path(__file__).parent.parent / "tests" / "verify" / "zoo"
BAR = 0.99
COMPARISONS = 120

OPERATORS = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod, ast.Mod: ast.FloorDiv, ast.BitAnd: ast.BitOr,
    ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq,
}  # fmt: skip
FUNCTIONS = {"max": "min", "min": "max", "maximum": "minimum", "exp": "exp2", "rsqrt": "sqrt"}
STRIDES = ("stride", "row_stride", "col_stride", "down", "right")


def variants(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """The kind of each edit of this one node, and the node that takes its place."""

    def changed(**fields: object) -> ast.AST:
        twin = copy.copy(node)
        vars(twin).update(fields)
        return twin

    def less_one(value: ast.expr) -> ast.expr:
        return ast.BinOp(value, ast.Sub(), ast.Constant(1))

    match node:
        case ast.BinOp(op=op) | ast.AugAssign(op=op) if type(op) in OPERATORS:
            yield "operator", changed(op=OPERATORS[type(op)]())
        case ast.Compare(ops=[op], comparators=[bound]) if type(op) in OPERATORS:
            yield "bound", changed(ops=[OPERATORS[type(op)]()])
            yield "bound", changed(comparators=[less_one(bound)])
        case ast.Constant(value=value) if type(value) is int:
            yield "constant", ast.Constant(value + 1)
        case ast.Constant(value=value) if type(value) is float:
            yield "constant", ast.Constant(value * 1.05 if value else 1.0)
        case ast.Name(id=name, ctx=ast.Load()) if name in STRIDES:
            yield "stride", ast.Constant(1)
        case ast.Attribute(attr=name) if name in FUNCTIONS:
            yield "operator", changed(attr=FUNCTIONS[name])
        case ast.Call(func=ast.Name(id="float")):
            yield "constant", ast.Constant(0.0)
        case ast.Call(func=ast.Name(id="range"), args=[first, stop, step]):
            yield "bound", changed(args=[first, less_one(stop), step])
        case ast.Call(func=ast.Attribute(attr="load" | "store" as access), args=args):
            kept = 1 if access == "load" else 2
            if ast.unparse(node.func).startswith("tl.") and len(args) + len(node.keywords) > kept:
                yield "mask", changed(args=args[:kept], keywords=[])


def mutants(source: str) -> Iterator[tuple[str, str, str]]:
    """The kind, the edited line and the whole text of each edit inside a kernel."""
    tree = ast.parse(source)
    for kernel in tree.body:
        if "triton.jit" not in "".join(map(ast.unparse, getattr(kernel, "decorator_list", []))):
            continue
        for node in (node for statement in kernel.body for node in ast.walk(statement)):
            for kind, new in variants(node):
                lines = source.splitlines(keepends=True)
                before = (
                    "".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
                )
                after = lines[node.end_lineno - 1][node.end_col_offset :] + "".join(
                    lines[node.end_lineno :]
                )
                text = ast.unparse(new)
                if isinstance(new, ast.BinOp | ast.Compare):
                    text = f"({text})"
                edited = before + text + after
                yield kind, edited.splitlines()[node.lineno - 1].strip(), edited


class Judgement:
    """What is done outside the checker. It lives in a worker, since an edit may never end."""

    def __init__(self, spec: ProblemSpec, original: CandidateSpec) -> None:
        mend()
        self.judge = Judge(spec, gpu=False)
        self.problem, self.space = self.judge.problem, self.judge.space
        self.original = Loaded(original, self.problem)
        self.cases: list | None = None

    def allclose_catches(self, mutant: CandidateSpec) -> bool:
        """On the example's kind of values, at its sizes halved until they can be interpreted.

        The interpreter's address errors count in its favour, though a GPU would report few.
        """
        sizes = list(self.space.example)
        while self.space.elements(tuple(sizes)) > 2**16 and (
            even := [n for n in sizes if n % 2 == 0]
        ):
            # Rows before their length, which is what makes a wide softmax hard.
            first = sizes[0] if sizes[0] % 2 == 0 and sizes[0] > 64 else max(even)
            sizes[sizes.index(first)] //= 2
        values = self.judge.plan().values
        if values == "normal" and "torch.rand(" in self.problem.spec.path.read_text():
            values = "uniform"
        recipe = self.space.recipe(Trial(tuple(sizes), values))
        call = calls.build(self.problem, recipe, "cpu")
        with self.problem.running("cpu"):
            expected = tensors_in(call.function(*call.args))
        actual = self._result(Loaded(mutant, self.problem), recipe, budget=50_000)
        return isinstance(actual, str) or not all(
            a.shape == e.shape and torch.allclose(a.double(), calls.dense(e).double(), 1e-2, 1e-2)
            for a, e in zip(actual, expected, strict=False)
        )

    def difference(self, mutant: CandidateSpec) -> str | None:
        """An input on which the edit and the original differ by more than the last bit."""
        loaded = Loaded(mutant, self.problem)
        for recipe, expected in self._cases():
            actual = self._result(loaded, recipe)
            if isinstance(actual, str):
                if actual != "too long":
                    return f"{recipe.description}: {actual}"
                continue
            for a, e in zip(actual, expected, strict=True):
                eps = torch.finfo(e.dtype).eps if e.is_floating_point() else 0
                if not torch.allclose(a.double(), e.double(), eps, 0, equal_nan=True):
                    return recipe.description
        return None

    def _cases(self) -> list:
        if self.cases is None:
            self.cases, chance, plan = [], random.Random(0), self.judge.plan()
            for seed in range(1000, 1000 + 40 * COMPARISONS):
                round_sizes = chance.random() < 0.5
                sizes = tuple(
                    2 ** chance.randint(3, 7) if round_sizes else int(2 ** chance.uniform(0, 14))
                    for _ in plan.names
                )
                if len(self.cases) == COMPARISONS or self.space.elements(sizes) > 40_000:
                    continue
                values = plan.values if plan.values == "make_inputs" else chance.choice([*FLOATS])
                layout = chance.choice(["example", chance.choice([*LAYOUTS])])
                gradients = "autograd" in self.problem.spec.path.read_text()
                trial = Trial(sizes, values, layout, seed=seed, gradients=gradients)
                if recipe := self.judge.recipe(trial):
                    expected = self._result(self.original, recipe)
                    self.cases += [] if isinstance(expected, str) else [(recipe, expected)]
        return self.cases

    def _result(self, loaded, recipe, budget=600):
        call = loaded.instead_of(calls.build(self.problem, recipe, "cpu"), recipe, "cpu")
        call, wanted = calls.differentiable(call, recipe.trial)
        torch.manual_seed(0)
        try:
            with (
                scheduled(budget=budget),
                configured(0),
                self.problem.running("cpu"),
                Watch(Guards()),
            ):
                result = call.function(*call.args)
                gradients = calls.backward(result, wanted, recipe) if wanted else {}
        except OverBudget:
            return "too long"
        except Exception as error:
            return str(error)[:200]
        return [*calls.observe(result, {}).values.values(), *gradients.values()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "kernels", nargs="*", default=sorted(path.stem for path in ZOO.glob("*.py"))
    )
    names = parser.parse_args().kernels
    counts: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    with (
        tempfile.TemporaryDirectory() as folder,
        Worker({"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}) as worker,
        Checker(specs(names[0])[0], gpu=False) as checker,
    ):
        outside = Remote(worker, f"{Path(__file__).stem}:Judgement")
        for name in names:
            problem, original = specs(name)
            checker.turn_to(problem)
            outside.build(problem, original)
            for number, (kind, line, text) in enumerate(mutants(original.path.read_text())):
                mutant = CandidateSpec(Path(folder, f"{name}_{number}.py"), original.name)
                mutant.path.write_text(text)
                caught = not checker.check(mutant, shrink=False, timeout=20).correct
                if not caught and (witness := outside.call("difference", mutant)) is None:
                    counts[kind]["same"] += 1
                    print(f"same    {name}: {line}", file=sys.stderr)
                    continue
                if not caught:
                    print(f"MISSED  {name}: {line}\n        on {witness}", file=sys.stderr)
                try:
                    plain = outside.call("allclose_catches", mutant, timeout=60)
                except WorkerError as error:
                    if error.kind == "exception":
                        raise
                    plain = True
                    outside.revive()
                counts[kind].update(changed=1, caught=caught, allclose=plain)
    return report(counts)


def specs(name: str) -> tuple[ProblemSpec, CandidateSpec]:
    path = ZOO / f"{name}.py"
    is_module = "class Model(" in path.read_text()
    reference, candidate = ("Model", "ModelNew") if is_module else ("reference", "candidate")
    return ProblemSpec(path, reference), CandidateSpec(path, candidate)


def report(counts: dict[str, collections.Counter]) -> int:
    total = sum(counts.values(), collections.Counter())
    print("| Edit | Changes nothing | Changes behaviour | Checker | `allclose(1e-2)` |")
    print("|---" * 5 + "|")
    for kind, row in [*sorted(counts.items()), ("all", total)]:
        shares = [
            f"{row[by]} ({row[by] / max(row['changed'], 1):.1%})" for by in ("caught", "allclose")
        ]
        print(f"| {kind} | {row['same']} | {row['changed']} | {' | '.join(shares)} |")
    return int(total["caught"] < BAR * total["changed"])


if __name__ == "__main__":
    sys.exit(main())
