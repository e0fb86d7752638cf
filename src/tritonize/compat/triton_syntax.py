"""Give Python's syntax the meaning in the interpreter that Triton's compiler gives it."""

import ast
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from tritonize.compat.triton_schedule import spend

# The interpreter copies its own globals into every kernel's, which is how kernels reach this class.
_NAME = "_compiled_syntax"


class BranchOnBlock(Exception):
    """An `if` whose condition has several elements."""


class _Meaning:
    """What the rewritten kernels call."""

    @staticmethod
    def assigned(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(_Meaning.assigned, value))
        if isinstance(value, tl.constexpr):
            value = value.value
        return interpreter.interpreter_semantic.to_tensor(value, False)

    @staticmethod
    def condition(value: Any) -> Any:
        if isinstance(value, tl.tensor) and value.handle.data.size > 1:
            raise BranchOnBlock("the condition of a branch must be a scalar")
        return value

    @staticmethod
    def steps(*bounds: Any, step: Any = None, **hints: Any) -> Iterator[Any]:
        """The loop variable is a tensor, as wide as the widest bound."""
        semantic = interpreter.interpreter_semantic
        given = [bound for bound in (*bounds, step) if bound is not None]
        if len(bounds) == 1:
            given.insert(0, 0)
        dtypes = [semantic.to_tensor(bound).dtype for bound in given]
        dtype = functools.reduce(semantic.integer_promote_impl, dtypes)
        for index in range(*given):
            spend()
            yield semantic.scalar_constant(index, dtype)

    @staticmethod
    def logical(method: str, *operands: Callable[[], Any]) -> Any:
        """`and` and `or` stop early on constants, and work on each element of tensors."""
        tensors = []
        for operand in operands:
            value = operand()
            if isinstance(value, tl.tensor):
                tensors.append(value)
            elif bool(value) == (method == "logical_or"):
                return value
        return functools.reduce(getattr(tl.tensor, method), tensors) if tensors else value

    @staticmethod
    def negated(value: Any) -> Any:
        return value == 0 if isinstance(value, tl.tensor) else operator.not_(value)

    @staticmethod
    def extreme(function: Callable, *values: Any, **options: Any) -> Any:
        if function in (min, max) and any(isinstance(value, tl.tensor) for value in values):
            pairwise = tl.minimum if function is min else tl.maximum
            return functools.reduce(functools.partial(pairwise, **options), values)
        return function(*values, **options)


def _meaning(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(_NAME, ast.Load()), name, ast.Load())


def _call(name: str, *args: ast.expr) -> ast.expr:
    return ast.Call(_meaning(name), list(args), [])


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = _call("assigned", self.visit(node.value))
        return node

    def visit_If(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _call("condition", node.test)
        return node

    visit_IfExp = visit_While = visit_If

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        loop = node.iter
        if isinstance(loop, ast.Call) and ast.unparse(loop.func).split(".")[-1] == "range":
            loop.func = _meaning("steps")
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        method = "logical_and" if isinstance(node.op, ast.And) else "logical_or"
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(nothing, self.visit(value)) for value in node.values]
        return _call("logical", ast.Constant(method), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("negated", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max"):
            node.func, node.args = _meaning("extreme"), [node.func, *node.args]
        return node


def install() -> None:
    setattr(interpreter, _NAME, _Meaning)
    interpreter.FunctionRewriter.ast_transformer = _Rewriter()
    interpreter.InterpretedFunction.rewritten_fn.clear()
