"""Fake tensors with symbolic sizes, and what the dispatcher knows of an op."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_tensor
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Op = Any
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
ValueNeeded = (
    symbolic_shapes.GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
)
_CannotFake = (
    *ValueNeeded,
    fake_tensor.UnsupportedOperatorException,
    fake_tensor.DynamicOutputShapeException,
)
NO_VALIDATION = (torch.distributions.Distribution, "_validate_args", False)
"""The patch under which distributions, unless asked to, do not look at their arguments' values."""


class _Interceptor(TorchDispatchMode):
    def __init__(self, handle: Callable[[Op, tuple, dict], Any]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim" or op.__name__.startswith(("sym_", "is_contiguous")):
            return op(*args, **kwargs or {})
        return self.handle(op, args, kwargs or {})


class FakeWorld:
    """Runs PyTorch code without data, on sizes and scalars that are symbols."""

    def __init__(self) -> None:
        self._env = symbolic_shapes.ShapeEnv(duck_shape=False, specialize_zero_one=False)
        self._mode = fake_tensor.FakeTensorMode(
            shape_env=self._env, allow_non_fake_inputs=True, allow_fallback_kernels=False
        )
        self._count = 0
        self._forgotten: set[sympy.Basic] = set()
        self._fixed: list[sympy.Basic] = []
        self._interceptor: Any = None
        self.has_autograd = False

    @contextlib.contextmanager
    def intercepting(
        self, handle: Callable[[Op, tuple, dict], Any], autograd: bool = False
    ) -> Iterator[None]:
        """Send each op to `handle`. Composite ops arrive whole, unless `autograd` sees them."""
        self._interceptor, self.has_autograd = _Interceptor(handle), autograd
        with (
            mock.patch.object(logging.getLogger(fake_tensor.__name__), "disabled", True),
            self._mode,
            enable_python_dispatcher(),
            _replaying_views() if autograd else torch._C._AutoDispatchBelowAutograd(),
            self._interceptor,
        ):
            yield

    def decompose(self, op: Op, args: tuple, kwargs: dict) -> Any:
        """From inside `handle`: run a composite op as its parts, or return NotImplemented."""
        with self._interceptor:
            return op.decompose(*args, **kwargs)

    @contextlib.contextmanager
    def in_parts(self) -> Iterator[None]:
        """From inside `handle`: send it the ops of this block, which autograd does not see."""
        with self._interceptor, torch._C._AutoDispatchBelowADInplaceOrView():
            yield

    def number(self, example: float, is_size: bool = False) -> Any:
        self._count += 1
        source, kind = ConstantSource(f"n{self._count}"), symbolic_shapes.DimDynamic.DYNAMIC
        symbol = self._env.create_unspecified_symbol(example, source, kind)
        if isinstance(example, float):
            return self._env.create_symfloatnode(symbol, hint=example, source=source)
        if is_size:
            self._env.constrain_symbol_range(symbol, 0, 2**62)
        return self._env.create_symintnode(symbol, hint=example, source=source)

    def unknown(self, dtype: torch.dtype) -> Any:
        """A number that has no example, since it is read from a tensor."""
        with self._env.ignore_fresh_unbacked_symbols():
            if dtype.is_floating_point:
                return self._env.create_unbacked_symfloat()
            return self._env.create_unbacked_symint()

    def unknown_size(self) -> Any:
        size = self.unknown(torch.int64)
        torch._check(size >= 0)
        return size

    def dense(
        self, shape: Sequence[Any], order: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """A tensor without gaps, whose dimensions lie in `order`."""
        strides, stride = [1] * len(shape), 1
        for dim in reversed(order):
            strides[dim], stride = stride, stride * shape[dim]
        return self.tensor(shape, strides, dtype, device)

    def tensor(
        self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        with _disable_current_modes(), self._mode, enable_python_dispatcher(), self.unguarded():
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    @contextlib.contextmanager
    def unguarded(self, keep_ints: bool = True) -> Iterator[None]:
        """Let PyTorch branch on the example's sizes without recording that it did.

        A symbol that it turns into a plain int is still recorded, since the int may reach a
        shape, unless the caller accounts for that itself.
        """
        original = SymNode.guard_int

        def guard_int(node: Any, *args: Any) -> int:
            value = original(node, *args)
            self._fixed += [sympy.Eq(node._expr, value)] * keep_ints
            return value

        with self._env.suppress_guards(), mock.patch.object(SymNode, "guard_int", guard_int):
            yield

    @contextlib.contextmanager
    def only_equalities(self) -> Iterator[None]:
        """Forget this block's other guards: most are about which algorithm would be fastest."""
        start = len(self._env.guards)
        yield
        self._forgotten |= {g.expr for g in self._env.guards[start:] if not g.expr.is_Equality}

    def guards(self) -> list[sympy.Basic]:
        """What PyTorch has assumed of the symbols."""
        equal = [sympy.Eq(*pair, evaluate=False) for pair in self._env.replacements.items()]
        return (
            [g.expr for g in self._env.guards if g.expr not in self._forgotten]
            + equal
            + self._fixed
        )


@contextlib.contextmanager
def before_autograd(op: Op, replacement: Callable[..., Any]) -> Iterator[None]:
    """Call `replacement(original, ...)` where autograd would see `op`, also from inside C++.

    `original` is the op as eager PyTorch runs it, without any decomposition in Python.
    """
    keys = torch._C.DispatchKey
    own = keys.CompositeImplicitAutograd if is_composite(op) else keys.Autograd
    kernel = partial(replacement, partial(op._op_dk, own))
    with (
        mock.patch.dict(op.py_kernels, {keys.AutogradCPU: kernel, keys.AutogradCUDA: kernel}),
        mock.patch.dict(op._dispatch_cache, clear=True),
    ):
        yield


def _replaying_views() -> Any:
    """Autograd then differentiates a write to a view by the view's own ops, not by its strides."""
    return torch.autograd._force_original_view_tracking(True)


def latest_step() -> int:
    """The number of autograd's newest node. An op's node is made before the op runs."""
    return torch.autograd._get_sequence_nr() - 1


def running_step() -> int | None:
    """The number of the node that autograd is differentiating."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


@contextlib.contextmanager
def watching_branches(listener: Callable[[sympy.Basic, bool], None]) -> Iterator[None]:
    """Tell `listener` of each symbolic condition that Python branches on, and the way it went."""
    original = torch.SymBool.__bool__

    def decide(condition: Any) -> bool:
        outcome = original(condition)
        listener(expression_of(condition), outcome)
        return outcome

    with mock.patch.object(torch.SymBool, "__bool__", decide):
        yield


@contextlib.contextmanager
def trusting_examples() -> Iterator[None]:
    """A condition that will leave no guard has the value that the example gives it.

    PyTorch would first try to prove it, only to learn whether it needs a guard.
    """
    original = symbolic_shapes.ShapeEnv.evaluate_sym_node

    def evaluate(env: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(node.hint, bool) and (env._suppress_guards_tls() or _excludes_one(node)):
            return node.hint
        return original(env, node, *args, **kwargs)

    with mock.patch.object(symbolic_shapes.ShapeEnv, "evaluate_sym_node", evaluate):
        yield


@contextlib.contextmanager
def guessing(guess: Callable[[Any], bool | None]) -> Iterator[None]:
    """Where PyTorch branches on what only data decides, ask `guess`. With None it still raises."""
    original = symbolic_shapes.ShapeEnv.evaluate_sym_node

    def evaluate(env: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(env, node, *args, **kwargs)
        except symbolic_shapes.GuardOnDataDependentSymNode:
            if not node.is_bool() or (outcome := guess(torch.SymBool(node))) is None:
                raise
            return outcome

    with mock.patch.object(symbolic_shapes.ShapeEnv, "evaluate_sym_node", evaluate):
        yield


def _excludes_one(node: Any) -> bool:
    """Whether it says that a compound size is not 0 or 1, a guard that `Symbols` would drop."""
    condition = node._expr
    if not isinstance(condition, sympy.Ne if node.hint else sympy.Eq):
        return False
    return condition.rhs in (0, 1) and bool(condition.lhs.is_integer and condition.lhs.args)


def assume(condition: Any) -> None:
    """Let PyTorch rely on what only data decides. The caller sees to it that it is checked."""
    torch._check(condition)


def expression_of(number: Any) -> sympy.Basic:
    return number.node._expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def sliced(source: torch.Tensor, dim: int, start: Any, end: Any, step: Any) -> torch.Tensor:
    """Where data decides the size, torch 2.11 gives a slice a new unknown length, not a formula."""
    result = torch.ops.aten.slice.Tensor(source, dim, start, end, step)
    size, length = source.shape[dim], expression_of(result.shape[dim])
    is_plain = not any(isinstance(number, SYMBOLIC) for number in (start, end, step))
    if not (is_plain and length.is_Symbol and length != expression_of(size)):
        return result

    def clamped(bound: int) -> Any:
        return torch.sym_max(size + bound, 0) if bound < 0 else torch.sym_min(bound, size)

    first = clamped(start) if start else 0
    last = size if end is None or end == sys.maxsize else clamped(end)
    shape = list(result.shape)
    shape[dim] = (torch.sym_max(last - first, 0) + step - 1) // step
    return source.as_strided(shape, result.stride(), result.storage_offset())


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def needs_data(error: Exception) -> bool:
    """Whether an op raised this only because its tensors are fake."""
    return isinstance(error, _CannotFake) or "no fake impl registered" in str(error)


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    """From inside the fake world: ops run on real tensors, and nothing records them."""
    with _disable_current_modes(), no_python_dispatcher(), torch.no_grad():
        yield


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def values_of(tensor: torch.Tensor) -> Any:
    """`tolist()` of a real tensor, from inside the fake world."""
    with _disable_current_modes():
        return tensor.tolist()


def suggested_layout(tensor: torch.Tensor) -> torch.memory_format:
    """The memory format that PyTorch would give a result, going by the example's strides."""
    sizes, strides = (
        [n if isinstance(n, int) else n.node.hint for n in each]
        for each in (tensor.shape, tensor.stride())
    )
    if None in (*sizes, *strides):
        return torch.contiguous_format
    with _disable_current_modes():
        return suggest_memory_format(torch.empty_strided(sizes, strides, device="meta"))


def shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or a.untyped_storage()._cdata == b.untyped_storage()._cdata


def keyword_names(op: Op) -> set[str]:
    return {formal.name for formal in op._schema.arguments if formal.kwarg_only}


@contextlib.contextmanager
def as_called() -> Iterator[None]:
    """From inside `handle`: ops run as in eager PyTorch, under the caller's autocast."""
    with (
        torch._C._RestorePythonTLSSnapshot(),  # type: ignore[attr-defined]
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        no_python_dispatcher(),
    ):
        yield


def obeys_autocast(op: Op, device: str = "cuda") -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), f"Autocast{device.upper()}")


def is_composite(op: Op) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def list_factories() -> None:
    """PyTorch lists once what obeys the default device. No stand-in may be in place by then."""
    _device_constructors()


def taking_symbols() -> list[tuple[Any, str, Any]]:
    """Stand-ins for what refuses symbolic sizes: in torch 2.11, for a weighted binary loss."""
    functional = torch.nn.functional
    is_used = hasattr(functional, "_infer_size")
    return [(functional, "_infer_size", torch.broadcast_shapes)] * is_used
