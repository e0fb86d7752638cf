"""Record each op that the reference runs as a node."""

import contextlib
import sys
from collections.abc import Container, Sequence
from typing import Any
from unittest import mock

import torch

from tritonize.compat import fake
from tritonize.compat.fake import SYMBOLIC, Op
from tritonize.compat.torch_schemas import changed_arguments, named_arguments
from tritonize.graph.autocasting import autocast_operands
from tritonize.graph.copies import same_choice
from tritonize.graph.library import library_result
from tritonize.graph.lookups import RESIZED, resized
from tritonize.graph.memory import Memory, Root, Slot
from tritonize.graph.nodes import Node, Origin, Value, leaves, map_leaves
from tritonize.graph.origins import Origins
from tritonize.graph.parts import RULES
from tritonize.graph.parts.steps import FLOATS, Steps
from tritonize.graph.plain import with_shape
from tritonize.graph.preconditions import require_for_autograd, require_preconditions
from tritonize.graph.probing import probed_result
from tritonize.graph.refusals import (
    BranchOnValueError,
    LeavesDeviceError,
    RefusalError,
    UnsupportedWriteError,
)
from tritonize.graph.restated import RESTATED
from tritonize.graph.symbols import Symbols
from tritonize.graph.views import MAY_COPY, VIEWS, as_requested
from tritonize.graph.windows import pooled, pooled_rank

_LARGEST_CONSTANT = 4096
# The statements of a backward pass are numbered from here, after those of the forward pass.
_BACKWARD = 2**30


class Recorder:
    def __init__(
        self, symbols: Symbols, lowered: Container[str], selections_may_be_short: bool = True
    ) -> None:
        self._selections_may_be_short = selections_may_be_short
        self.symbols = symbols
        self.world = symbols.world
        self.lowered = lowered
        self.nodes: list[Node] = []
        self.memory = Memory(self.nodes)
        self.origins = Origins()
        self.depth = 0
        """How many ops are running: 0 while the user's own Python is."""
        self.unwatched: dict[int, torch.Tensor] = {}
        """By id, the module's own tensors, which must not pass for constants."""
        # The tensors are kept alive so that their ids stay their own.
        self._slots: dict[int, tuple[torch.Tensor, Slot]] = {}
        self._statements: dict[int, Origin | None] = {}
        """What made each of autograd's nodes."""
        self._differentiated: dict[Origin, Origin] = {}

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, _ in self._slots.values()]

    def bind(self, tensor: torch.Tensor, slot: Slot) -> None:
        self._slots[id(tensor)] = tensor, slot

    def slot(self, tensor: torch.Tensor) -> Slot:
        if id(tensor) not in self._slots:
            if id(tensor) in self.unwatched:
                raise RefusalError(
                    "this reaches the module's tensor through a closure or another object",
                    "Read it as an attribute of `self`, in a method.",
                )
            if fake.is_fake(tensor) or tensor.is_meta or tensor.numel() > _LARGEST_CONSTANT:
                raise RefusalError(
                    f"this reads a tensor of shape {list(tensor.shape)}, which is not an argument, "
                    "a parameter or a buffer",
                    "Pass it as an argument.",
                )
            value = self.describe(tensor)
            self.nodes.append(Node("constant", {"values": fake.values_of(tensor)}, [value]))
            self.bind(tensor, Slot(Root(value, tracked=False, frozen_by="a global tensor")))
        return self._slots[id(tensor)][1]

    def describe(self, tensor: torch.Tensor) -> Value:
        shape = tuple(self.symbols.of(size, is_size=True) for size in tensor.shape)
        strides = [self.symbols.traced(self.symbols.of(s, is_size=True)) for s in tensor.stride()]
        sizes = [self.symbols.traced(size) for size in shape]
        return Value(shape, tensor.dtype, layout_of(sizes, strides), origin=self._origin())

    def _origin(self) -> Origin | None:
        """In a backward pass, the statement that is being differentiated."""
        step = fake.running_step() if self.world.has_autograd else None
        if (origin := self.origins.current()) or step is None:
            return origin
        if (forward := self._statements.get(step)) is None:
            return None
        order = _BACKWARD + len(self._differentiated)
        text = forward.text and f"Gradient of: {forward.text}"
        return self._differentiated.setdefault(forward, Origin(order, text))

    def is_sparse(self, item: Any) -> bool:
        return id(item) in self._slots and self._slots[id(item)][1].root.value.is_sparse

    def library_call(
        self, name: str, args: dict[str, Any], shape: Sequence[Any], dtype: Any, op: Op = None
    ) -> torch.Tensor:
        """Record a call of the kernel library, whose result is new and contiguous."""
        tensors = [item for item in args.values() if isinstance(item, torch.Tensor)]
        result = self.world.dense(shape, range(len(shape)), dtype, tensors[0].device)
        self.record(name, args, [result], op)
        return result

    def record(
        self, name: str, args: dict[str, Any], results: Sequence[torch.Tensor], op: Op
    ) -> Node:
        """A call whose results are new tensors, which the caller has worked out."""
        node = Node(name, self._arguments(args), list(map(self.describe, results)), op)
        self.nodes.append(node)
        tensors = [item for item in leaves(args) if isinstance(item, torch.Tensor)]
        tracked = torch.is_grad_enabled() and any(self.slot(tensor).tracked for tensor in tensors)
        for result, value in zip(results, node.results, strict=True):
            self.bind(result, Slot(Root(value, tracked)))
        return node

    def name_variables(self) -> None:
        for name, item in self.origins.variables():
            if isinstance(item, torch.Tensor) and id(item) in self._slots:
                value = self.memory.read(self.slot(item))
                value.name = value.name or name

    def handle(self, op: Op, args: tuple, kwargs: dict) -> Any:
        if not self.depth:
            self.name_variables()
            if self.world.has_autograd and fake.latest_step() not in self._statements:
                self._statements[fake.latest_step()] = self.origins.current()
        self.depth += 1
        try:
            with fake.trusting_examples():
                return self._handle(op, args, kwargs)
        finally:
            self.depth -= 1

    def _handle(self, op: Op, args: tuple, kwargs: dict) -> Any:
        packet, _, overload = op.__name__.partition(".")
        if op.namespace != "aten":
            packet = f"{op.namespace}::{packet}"
        elif not packet.endswith("__"):
            packet = packet.removesuffix("_")
        if packet in ("is_nonzero", "equal", "allclose"):
            raise BranchOnValueError
        if packet.startswith("_nested_tensor_from_mask"):
            raise RefusalError(
                "this encoder drops padding by the mask's values, so it has no single graph",
                "Build it with enable_nested_tensor=False.",
            )
        if packet == "is_same_size" and self.depth == 1:
            return self.symbols.decide_alike(args[0].shape, args[1].shape)
        if packet == "_efficientzerotensor":  # PyTorch would compute with it on the meta device.
            return self._handle(torch.ops.aten.zeros.default, args, kwargs)
        if packet in ("item", "_local_scalar_dense"):
            return self._item(args[0])
        name = packet if overload == "default" else f"{packet}.{overload}"
        if self.depth == 1 and not self.world.has_autograd:
            args, kwargs = autocast_operands(self.symbols, op, args, kwargs)
        if name == "linalg_matmul":
            return self._handle(torch.ops.aten.matmul.default, args, kwargs)
        if (result := library_result(self, op, args, kwargs)) is not None:
            return result
        if self.world.has_autograd:
            result = self._in_parts(name, op, args, kwargs)
            if result is not NotImplemented:
                return result
        elif op in RESTATED and (result := self._restated(op, args)) is not NotImplemented:
            return result
        if name == "view.dtype" and args[1].itemsize != args[0].element_size():
            return self._compute("view_as_other_width", op, args, kwargs, is_lowered=False)
        if packet in ("slice", "narrow") and self._is_cut_by_values(op, args, kwargs):
            return self._compute(name, op, args, kwargs, is_lowered=False)
        if name in VIEWS or packet in VIEWS:
            return self._view(name if name in VIEWS else packet, op, args, kwargs)
        if packet == "dropout" and not (args[1] and args[2]):
            return args[0]
        is_lowered = name in self.lowered or packet in self.lowered
        if not is_lowered and (result := self._decomposed(op, args, kwargs)) is not NotImplemented:
            return result
        return self._compute(name, op, args, kwargs, is_lowered)

    def _is_cut_by_values(self, op: Op, args: tuple, kwargs: dict) -> bool:
        """Such a slice stays in PyTorch: no example says whether its bounds pass an end."""
        source, dim, *bounds = named_arguments(op, args, kwargs).values()
        numbers = [self.symbols.of(x) for x in bounds if x is not None]
        if self._selections_may_be_short and numbers not in ([1], [0, sys.maxsize, 1]):
            numbers.append(self.symbols.of(source.shape[dim]))
        return any(map(self.symbols.unknown_in, numbers))

    def _restated(self, op: Op, args: tuple) -> Any:
        """As if the user had written its rule, so that each branch on a size is a condition."""
        with self.world.in_parts(), self.world.unguarded(), mock.patch.object(self, "depth", 0):
            return RESTATED[op](*args)

    def _in_parts(self, name: str, op: Op, args: tuple, kwargs: dict) -> Any:
        """An op that autograd brings, by its rule."""
        if name == "_reshape_alias":
            return self._view("reshape", torch.ops.aten.reshape.default, args[:2], {})
        if name == "_unsafe_view":
            return self._own_root(self._view(name, op, args, kwargs))
        rule = RULES.get(name) or RULES.get(name.partition(".")[0])
        if rule is None or args[0].dtype not in FLOATS:
            return NotImplemented
        written = list(changed_arguments(op))
        if fake.keyword_names(op).intersection(written):
            return NotImplemented
        with self.world.in_parts(), self.world.unguarded():
            steps = Steps(self, name.partition(".")[0].lstrip("_").removeprefix("native_"))
            result = rule(steps, *named_arguments(op, args, kwargs).values())
            if result is not NotImplemented and written == ["self"]:
                return args[0].copy_(result)
            return map_leaves(result, lambda x: self._own_root(x) if torch.is_tensor(x) else x)

    def _own_root(self, tensor: torch.Tensor) -> torch.Tensor:
        """Autograd takes it for a new tensor, so it must not count as a view here either."""
        slot = self.slot(tensor)
        if slot.views and slot.root.initial is None:
            self.bind(tensor, Slot(Root(self.memory.use(slot), slot.tracked)))
        return tensor

    def _item(self, tensor: torch.Tensor) -> Any:
        if tensor.dtype == torch.bool or tensor.is_complex():
            raise BranchOnValueError
        if not fake.is_fake(tensor):
            return next(leaves(fake.values_of(tensor)))
        number = self.world.unknown(tensor.dtype)
        self.nodes.append(
            Node("item", self._arguments({"self": tensor}), [self.symbols.of(number)])
        )
        return number

    def _view(self, name: str, op: Op, args: tuple, kwargs: dict) -> Any:
        source, slot = args[0], self.slot(args[0])
        shape = self.memory.read(slot).shape
        if name == "lift_fresh":  # `torch.tensor(...)`, which is nobody else's
            slot.root.frozen_by = None
        if op.__name__.partition(".")[0].endswith("_") and slot.root.initial and not slot.views:
            raise UnsupportedWriteError("changes the shape of an argument")
        given = named_arguments(op, args, kwargs)
        with self.world.unguarded(keep_ints=name not in ("chunk", "split", "select")):
            result = as_requested(self.symbols, name, given, op(*args, **kwargs))
        tensors = list(leaves(result))
        values = [self.describe(tensor) for tensor in tensors]
        named = self._arguments(given)
        views = VIEWS[name](self.symbols, shape, named, [value.shape for value in values])
        for tensor, view, value in zip(tensors, views, values, strict=True):
            may_copy = same_choice(self.symbols, name, source, tensor) if name in MAY_COPY else None
            viewed = slot.viewed(view, may_copy)
            if may_copy and not fake.shares_storage(tensor, source):
                self.nodes.append(Node("clone", {"self": self.memory.read(viewed)}, [value]))
                tracked = slot.tracked and torch.is_grad_enabled()
                root = Root(value, tracked, copy_of=viewed, forks=slot.root.forks)
                viewed = Slot(root, forks=viewed.forks)
            self.bind(tensor, viewed)
        return result

    def _decomposed(self, op: Op, args: tuple, kwargs: dict) -> Any:
        """The result of a composite op's parts, if the compiler can take all of them."""
        roots = [self.slot(item).root for item in leaves([args, kwargs]) if torch.is_tensor(item)]
        before = [vars(root) | {"writes": list(root.writes)} for root in roots]
        count, viewed = len(self.nodes), dict(self.memory.viewed)
        # Whole, these need no guards, and PyTorch has faster kernels for them than their parts.
        if op.__name__.startswith(_NEVER_DECOMPOSED):
            return NotImplemented
        with contextlib.suppress(UnsupportedWriteError, BranchOnValueError, *fake.ValueNeeded):
            result = self.world.decompose(op, args, kwargs)
            names = [node.name for node in self.nodes[count:] if node.op is not None]
            if all(n in self.lowered or n.partition(".")[0] in self.lowered for n in names):
                return result
        del self.nodes[count:]
        self.memory.viewed = viewed
        for root, state in zip(roots, before, strict=True):
            vars(root).update(state)
        return NotImplemented

    def _compute(self, name: str, op: Op, args: tuple, kwargs: dict, is_lowered: bool) -> Any:
        named = named_arguments(op, args, kwargs)
        tensors = [item for item in leaves(named) if isinstance(item, torch.Tensor)]
        node = Node(name, self._arguments(named), [], op)
        written = [key for key in changed_arguments(op) if named[key] is not None]
        statistics = [key for key in _updated_statistics(name, named) if key not in written]
        written += statistics
        targets = list(leaves([named[key] for key in written]))
        # Before the op runs, since it may stop at a length that data decides.
        for target in filter(torch.is_tensor, targets):
            self.slot(target).root.require_writable()
        shown: list[torch.Tensor] = []
        if name.startswith(_UPSAMPLING) and op.namespace == "aten" and name.endswith("_backward"):
            result = with_shape(self.symbols, op, named, named["input_size"])
        elif name == "slice.Tensor":
            with self.world.only_equalities():
                result = fake.sliced(*named.values())
        elif not is_lowered or (written and pooled_rank(name.partition(".")[0])):
            with contextlib.nullcontext() if is_lowered else self.world.only_equalities():
                result, shown = self._result(op, args, kwargs)
        elif rank := pooled_rank(name):
            result = pooled(self.symbols, op, rank, named)
        elif name in ("batch_norm", "instance_norm", "group_norm", "layer_norm"):
            result = with_shape(self.symbols, op, named, args[0].shape)
        elif name in RESIZED:
            result = resized(self.symbols, op, name, named)
        else:
            # In a part of a composite op nothing is guessed, so that the op stays whole instead.
            guess = self.symbols.guessed if self.depth == 1 else lambda condition: None
            with self.world.unguarded(), fake.guessing(guess):
                result = op(*args, **kwargs)
        if not written and any(result is tensor for tensor in tensors):
            return result
        _require_one_device(tensors, result)
        node.written, node.returns_sequence = tuple(written), isinstance(result, list | tuple)
        fresh = [
            item
            for item in leaves(result)
            if not any(item is target for target in targets) and (item is not None or not written)
        ]
        if not any(isinstance(item, torch.Tensor) for item in targets + fresh):
            return result
        node.results = [self.describe(t) if torch.is_tensor(t) else None for t in targets + fresh]
        self.nodes.append(node)
        if is_lowered:
            require_preconditions(self.symbols, node)
        if self.world.has_autograd:
            require_for_autograd(self.symbols, node)

        tracked = torch.is_grad_enabled() and any(self.slot(tensor).tracked for tensor in tensors)
        for k, (tensor, value) in enumerate(zip(targets + fresh, node.results, strict=True)):
            if value is None:
                continue
            flows = tracked and (value.dtype.is_floating_point or value.dtype.is_complex)
            if k < len(targets):
                self._write(self.slot(tensor), value, flows and not statistics)
                continue
            root = Root(value, flows)
            for other in tensors:
                shares = tensor.layout == torch.strided and fake.shares_storage(tensor, other)
                if shares or any(other is x for x in shown):
                    memory = f"memory that the result of {op} also shows"
                    root.frozen_by = self.slot(other).root.frozen_by = memory
            self.bind(tensor, Slot(root))
        return result

    def _write(self, slot: Slot, value: Value, tracked: bool) -> None:
        given = slot.root.initial
        if given and not slot.views and self.symbols.differ(given.shape, value.shape):
            raise UnsupportedWriteError("changes the shape of an argument")  # as `out=` may
        self.memory.write(slot, value, tracked)

    def _result(self, op: Op, args: tuple, kwargs: dict) -> tuple[Any, list[torch.Tensor]]:
        """And the operands that it shows, where fake tensors do not tell."""
        try:
            return op(*args, **kwargs), []
        except Exception as error:
            if not fake.needs_data(error):
                raise
        return probed_result(self.symbols, op, args, kwargs)

    def _arguments(self, named: dict[str, Any]) -> dict[str, Any]:
        def convert(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                return self.memory.use(self.slot(item))
            return self.symbols.of(item) if isinstance(item, SYMBOLIC) else item

        return map_leaves(named, convert)


_UPSAMPLING = ("upsample", "_upsample")
_NEVER_DECOMPOSED = (
    *("matmul", "linear.", "conv", "einsum", "scaled_dot", "lstm", "gru", "rnn_"),
    *_UPSAMPLING,  # Their parts also round an index otherwise than eager PyTorch.
)


def _updated_statistics(name: str, args: dict[str, Any]) -> list[str]:
    """The arguments that a norm writes to, although its schema does not say so."""
    is_norm = name.endswith(("batch_norm", "instance_norm", "batch_norm_impl_index"))
    updates = is_norm and (args.get("training") or args.get("use_input_stats"))
    return [key for key in ("running_mean", "running_var") if updates and args.get(key) is not None]


def _require_one_device(operands: list[torch.Tensor], result: Any) -> None:
    """A generated file puts every tensor on its inputs' device."""
    if not isinstance(result, torch.Tensor):  # Among several results, a seed may be elsewhere.
        return
    device, source = result.device, (operands or [result])[0].device
    if (source.type == "cuda" and device != source) or device.type not in ("cpu", "cuda"):
        raise LeavesDeviceError(str(device))


def layout_of(sizes: list[int], strides: list[int]) -> tuple[int, ...]:
    """Dimensions from outermost to innermost. Those whose stride says nothing keep their place."""
    moving = [dim for dim, size in enumerate(sizes) if size > 1 and strides[dim] > 0]
    ordered = iter(sorted(moving, key=lambda dim: -strides[dim]))
    return tuple(next(ordered) if dim in moving else dim for dim in range(len(sizes)))
