"""Formulas that people write by hand. Where the ops agree, they give the wiring and constants."""

import ast
from dataclasses import dataclass
from functools import cache

_TANH = "(1.0 + tanh(0.7978845608028654 * {}))"
_CUBICS = (
    "(x + 0.044715 * x**3)",
    "(x + 0.044715 * x * x * x)",
    "(x + 0.044715 * (x * x * x))",
    "x * (1.0 + 0.044715 * x * x)",
)
_GATES = (
    *(_TANH.format(cubic) for cubic in _CUBICS),
    "(1.0 + erf(x / 1.4142135623730951))",
    "(1.0 + erf(x * 0.7071067811865476))",
)
_SCALINGS = ("{} * rsqrt({} + {})", "{} / sqrt({} + {})")
_CENTRED = (
    ("(d := x - mean(x))", "mean(d**2)"),
    ("(d := x - mean(x))", "mean(d * d)"),
    ("(x - mean(x))", "var(x)"),
)
_FORMULAS = {
    "GELU": [form.format(gate) for gate in _GATES for form in ("0.5 * x * {}", "x * (0.5 * {})")],
    "LayerNorm": [
        *(form.format(top, spread, 1e-5) for form in _SCALINGS for top, spread in _CENTRED),
        *(
            f"m = mean(x); v = {spread}; " + form.format("(x - m)", "v", 1e-5)
            for form in _SCALINGS
            for spread in ("mean((x - m)**2)", "var(x)")
        ),
        *(
            f"d = x - mean(x); r = rsqrt(mean({square}) + 1e-5); d * r"
            for square in ("d**2", "d * d")
        ),
    ],
    "RMSNorm": [
        form.format("x", f"mean({square})", 1e-6)
        for form in _SCALINGS
        for square in ("x**2", "x * x")
    ],
    "softmax": [f"(e := exp(x - {top}(x))) / sum(e)" for top in ("max", "amax")],
    "SiLU": ["x * sigmoid(x)"],
    "QuickGELU": ["x * sigmoid(1.702 * x)"],
}
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}

INPUT = -1


@dataclass(frozen=True)
class Move:
    op: str
    tensors: tuple[int, ...]
    """INPUT, or the place of an earlier move."""
    constant: float | None


@cache
def idioms() -> list[tuple[str, list[Move]]]:
    """Each with its ops in the order that Python runs them; the longest first."""
    found = [(name, _moves(text)) for name, texts in _FORMULAS.items() for text in texts]
    return sorted(found, key=lambda idiom: -len(idiom[1]))


def _moves(text: str) -> list[Move]:
    moves: list[Move] = []
    names = {"x": INPUT}

    def visit(node: ast.AST) -> int:
        match node:
            case ast.Name(name):
                return names[name]
            case ast.Expr(value):
                return visit(value)
            case ast.NamedExpr(ast.Name(name), value) | ast.Assign([ast.Name(name)], value):
                names[name] = visit(value)
                return names[name]
            case ast.BinOp(left, operator, right):
                op, operands = _OPERATORS[type(operator)], [left, right]
            case ast.Call(ast.Name(op), operands):
                pass
        tensors = tuple(visit(item) for item in operands if not isinstance(item, ast.Constant))
        constants = (ast.literal_eval(item) for item in operands if isinstance(item, ast.Constant))
        moves.append(Move(op, tensors, next(constants, None)))
        return len(moves) - 1

    for statement in ast.parse(text).body:
        visit(statement)
    return moves
