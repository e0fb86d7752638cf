"""Recognise a reference that only multiplies two lists of matrices, pair by pair.

Its file takes lists of any length. The graph shows what it does with the example's; its source
shows that it would do the same with any other.
"""

import ast
import builtins
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from tritonize.compiler.plan import LibraryCall, Plan, Ref
from tritonize.graph.nodes import Output, View

# With these alone, code can neither count the items nor tell one from another.
_CALLS = {"zip", "map", "list", "tuple", "append", "matmul", "mm", "linear", "t"}
_SYNTAX = (
    *(ast.Return, ast.Expr, ast.For, ast.ListComp, ast.GeneratorExp, ast.keyword),
    *(ast.Name, ast.Attribute, ast.BinOp, ast.MatMult, ast.expr_context),
)
_TRANSPOSED = (View("permute", ((1, 0),)),)


@dataclass(frozen=True)
class Mapping:
    call: LibraryCall
    lists: tuple[str, str]
    """The parameters that hold the left and the right factors."""
    transposed: bool
    """Whether each right factor is."""
    dtype: torch.dtype
    container: type


def mapping_in(plan: Plan, function: Callable[..., Any]) -> Mapping | None:
    call, result = plan.steps[0] if len(plan.steps) == 1 else None, plan.graph.result
    if not isinstance(call, LibraryCall) or call.node.name != "grouped_lists" or plan.updates:
        return None
    if type(result) not in (list, tuple) or not all(isinstance(x, Output) for x in result):
        return None
    returned = [None if x.views else plan.outputs.get(x.base) for x in result]
    if returned != [Ref(buffer) for buffer in call.results] or len(plan.inputs) != 2 * len(result):
        return None
    paths = {plan.inputs[x.value]: x.path for x in plan.graph.inputs if x.value in plan.inputs}
    names = list(inspect.signature(function).parameters)
    found = [[(paths[ref.buffer], ref.views) for ref in call.args[side]] for side in "ab"]
    for left, right in (names, names[::-1]) if len(names) == 2 else ():
        for views in ((), _TRANSPOSED):
            sides = ((left, ()), (right, views))
            wanted = [[(f"{name}[{k}]", how) for k in range(len(result))] for name, how in sides]
            if found == wanted and _ignores_length(function):
                dtype = call.results[0].dtype
                return Mapping(call, (left, right), bool(views), dtype, type(result))
    return None


def _ignores_length(function: Callable[..., Any]) -> bool:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return False
    if not isinstance(definition, ast.FunctionDef) or definition.decorator_list:
        return False
    body = definition.body[ast.get_docstring(definition) is not None :]
    nodes = [node for statement in body for node in ast.walk(statement)]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    outer = {name.id for name in names} - local - set(inspect.signature(function).parameters)
    scope = vars(builtins) | function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    return all(map(_is_blind, nodes)) and all(_is_stock(scope.get(name)) for name in outer)


def _is_stock(item: object) -> bool:
    """The user's own function could branch on a size, and a third list could cut `zip` short."""
    if isinstance(item, ModuleType):
        return item.__name__.partition(".")[0] == "torch"
    stock = (zip, map, list, tuple, torch.matmul, torch.mm, torch.t, torch.nn.functional.linear)
    return any(item is known for known in stock)


def _is_blind(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name in _CALLS
        case ast.Constant(value=value):
            return isinstance(value, bool)
        case ast.comprehension(ifs=[]) | ast.List(elts=[]) | ast.Assign(targets=[ast.Name()]):
            return True
        case ast.Tuple(ctx=ast.Store()):
            return True
    return isinstance(node, _SYNTAX)
