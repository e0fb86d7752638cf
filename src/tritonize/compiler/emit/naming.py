"""What a kernel calls the values that the user gave no name."""

import re
from collections import Counter
from collections.abc import Mapping

from tritonize.compiler.arrays import Index, Label
from tritonize.compiler.emit.loads import Loads
from tritonize.compiler.emit.stencils import directions
from tritonize.compiler.expr import COMPARISONS, Buffer, Expr, lookups_in, walk
from tritonize.compiler.plan import Kernel, uncast

_BY_LAST_STEP = {
    **{"add": "summed", "sub": "difference", "mul": "scaled", "div": "ratio", "exp": "exps"},
    **dict.fromkeys(COMPARISONS, "mask"),
    **{"and": "mask", "where": "chosen", "size": "index", "random": "bits", "scan": "running"},
    **{"maximum": "largest", "minimum": "smallest"},
}
_REDUCTIONS = {"sum": "total", "prod": "product", "max": "peak", "min": "least", "count": "count"}
_OPERANDS = {"mul": "factor", "add": "term", "sub": "term", "div": "divisor", "pow": "exponent"}
# The ops whose own name says more about a result than its last step does.
_NAMED_FUNCTION = re.compile(
    r"[a-z_]*(lu|sigmoid|tanh|swish|mish|softplus|softmax|norm|pool)[1-3]?d?"
)


class Naming:
    def __init__(
        self, kernel: Kernel, centres: Mapping[tuple[Buffer, Index], Index], loads: Loads
    ) -> None:
        self._labels, self._loads = kernel.labels, loads
        self._reads = Counter(load.detail[0] for load in kernel.find("load"))
        self._directions = directions(centres)
        self._masks: dict[Expr, str] = {}
        for load in kernel.find("load"):
            direction = self._directions.get(load.detail)
            is_side = direction and direction[-1].isalpha()
            wish = f"has_{direction}" if is_side else f"in_{load.detail[0].name}"
            if self._masks.setdefault(load.args[0], wish) != wish:
                self._masks[load.args[0]] = "in_bounds"
        for mask, wish in list(self._masks.items()):  # A long one is built up in steps.
            while mask.op == "and" and (mask := mask.args[0]).op == "and":
                self._masks.setdefault(mask, wish)
        self._users: dict[Expr, list[Expr]] = {x: [] for x in walk(s.value for s in kernel.stores)}
        for expr in self._users:
            for arg in expr.args:
                self._users[arg].append(expr)
        self._stored = {uncast(store.value): store for store in reversed(kernel.stores)}
        self._theirs = {self._label(x).name for x in self._users if not loads.within(x)}
        self._theirs |= {str(x) for size in kernel.find("size") for x in size.detail.free_symbols}
        self._better: dict[Expr, str] = {}
        self._better |= self._parts()  # first, since the others go by these names
        self._better |= self._namesakes()

    def wish(self, expr: Expr, otherwise: str) -> str:
        return self._better.get(expr) or self._by_itself(expr, otherwise)

    def number(self, expr: Expr) -> str:
        """Of the parameter that holds it. A name of the user's is for the tensor made from it."""
        return self._better.get(expr) or self._role(expr)

    def told_apart(self, expr: Expr) -> str | None:
        """Its name, if that is to tell it from others of its kind."""
        return self._better.get(expr)

    def _label(self, expr: Expr) -> Label:
        return self._labels.get(expr) or Label()

    def _parts(self) -> dict[Expr, str]:
        """Elements of one tensor go by the views that part them: `a, gate = h.chunk(2)`."""
        elements: dict[object, list[Expr]] = {}
        for expr in self._users:
            if (label := self._label(expr)).name and label.owner:
                elements.setdefault((label.owner, label.name), []).append(expr)
        found = {}
        for group in (group for group in elements.values() if group[1:]):
            counts = Counter(view for expr in group for view in {*self._label(expr).views})
            for expr in group:
                if own := [view for view in self._label(expr).views if counts[view] == 1]:
                    found[expr] = own[0]
        return found

    def _namesakes(self) -> dict[Expr, str]:
        """Values that only a number would tell apart go by what each is for: `x_seed`, `y_seed`."""
        served = self._served()
        groups: dict[str, list[Expr]] = {}
        for expr in self._users:
            if self._is_generic(expr):
                groups.setdefault(self._by_itself(expr, "value"), []).append(expr)
        found: dict[Expr, str] = {}
        for wish, group in groups.items():
            names = {x: name for x in group if (name := self._qualified(x, wish, served[x]))}
            is_taken = wish in self._theirs and not self._loads.within(group[0])
            if is_taken or len({names.get(expr) for expr in group}) > 1:
                # A load has its tensor's name, which is better than a longer one with a number.
                counts = Counter(name for x, name in names.items() if self._loads.within(x))
                found |= {expr: name for expr, name in names.items() if counts[name] < 2}
        return found

    def _qualified(self, expr: Expr, wish: str, served: set[str]) -> str | None:
        """A reduction goes by where it is stored, or else by what it reduces, if that is named."""
        if expr.op != "reduce":
            return f"{min(served)}_{wish}" if len(served) == 1 and wish not in served else None
        if expr in self._stored:
            return self._stored[expr].buffer.name
        term = _squared(expr) or expr.args[0]
        if self._label(term).name or self._loads.within(term):
            return f"{self.wish(term, 'value')}_{wish}"
        if len(served) == 1:
            return f"{min(served)}_{expr.detail[0] if wish in served else wish}"
        return None

    def _is_generic(self, expr: Expr) -> bool:
        """Whether its name says only where it came from, or what kind of value it is."""
        if expr in self._better:
            return False
        if load := self._loads.within(expr):
            is_whole = not any(self._loads.within(user) is load for user in self._users[expr])
            return is_whole and not self._directions.get(load.detail)
        is_formula = expr.op == "size" and not (expr.detail.is_integer or expr.detail.is_Symbol)
        return not self._label(expr).name and (is_formula or expr.op in ("reduce", "random"))

    def _served(self) -> dict[Expr, set[str]]:
        """For each value, the nearest named ones that it goes into."""
        served: dict[Expr, set[str]] = {}
        for expr, users in reversed(self._users.items()):
            served[expr] = set()
            for user in users:
                name = self._better.get(user) or self._label(user).name
                served[expr] |= {name} if name and not self._loads.within(user) else served[user]
        return served

    def _reduction(self, expr: Expr) -> str:
        # The user's name is on the rounded result, which needs no variable if it is only stored.
        store = self._stored.get(expr)
        if store and not self._users[store.value] and (name := self._label(store.value).name):
            return name
        return "squares" if _squared(expr) else _REDUCTIONS[expr.detail[0]]

    def _role(self, expr: Expr) -> str:
        """One that the host works out is named for what the kernel does with it."""
        roles = {
            _OPERANDS.get(user.op) if user.args[-1] is expr or user.op in ("mul", "add") else None
            for user in self._users.get(expr, [])
        }
        role = roles.pop() if len(roles) == 1 else None
        # In `x / (divisor + 1)`, the user's `divisor` is another number.
        return role if role and role not in self._theirs else "scalar"

    def _by_itself(self, expr: Expr, otherwise: str) -> str:
        label = self._label(expr)
        source = expr.args[0] if expr.op == "cast" else expr
        if source.op == "load":
            name, direction = source.detail[0].name, self._directions.get(source.detail)
            if direction and label.name in (None, name):
                return f"{name}_{direction}"
            lookups = list(lookups_in(source.detail[1]))
            is_ambiguous = label.name in (None, name) and self._reads[source.detail[0]] > 1
            if is_ambiguous and len(lookups) == 1:
                return f"{name}_at_{self.wish(lookups[0].value, 'index')}"
            return label.name or name
        if label.name:
            return label.name
        if expr.op == "reduce":
            return self._reduction(expr)
        if expr.op == "size" and not expr.detail.is_integer:
            return self._role(expr)
        if expr.op in (*COMPARISONS, "and") and expr in self._masks:
            return self._masks[expr]
        if label.owner and _NAMED_FUNCTION.fullmatch(label.owner.op):
            return label.owner.op
        if expr in self._loads.padded:
            return self.wish(expr.args[1], otherwise)
        return _BY_LAST_STEP.get(expr.op, otherwise)


def _squared(reduction: Expr) -> Expr | None:
    """What it sums the squares of."""
    term = reduction.args[0]
    is_square = reduction.detail[0] == "sum" and term.op == "mul" and term.args[0] is term.args[1]
    return term.args[0] if is_square else None
