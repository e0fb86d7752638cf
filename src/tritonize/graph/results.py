"""What the caller sees of a call: its result, and its changes to the inputs."""

from collections import Counter
from typing import Any

import torch

from tritonize.compat.fake import SYMBOLIC
from tritonize.errors import InputError
from tritonize.graph.memory import Root, Slot
from tritonize.graph.nodes import Mutation, Output, leaves, map_leaves
from tritonize.graph.recorder import Recorder

# With more slices than this, one pass over the whole tensor is likely the quicker.
_MOST_PARTS = 8


def outputs_of(result: Any, recorder: Recorder) -> Any:
    tensors = {id(item): item for item in leaves(result) if isinstance(item, torch.Tensor)}
    sharing = Counter(recorder.slot(tensor).root for tensor in tensors.values())

    def output(slot: Slot) -> Output:
        root = slot.root
        recorder.memory.use(slot)
        if root.initial is not None:
            return Output(root.initial, slot.views, slot.tracked)
        # The caller cannot tell a view of a temporary from a new tensor.
        expanded = any(view.kind == "expand" for view in slot.views)
        if sharing[root] == 1 and not expanded and slot.views:
            return Output(recorder.memory.read(slot), (), slot.tracked)
        twin = root.copy_of
        if twin and twin.root.initial is not None and not root.writes and not twin.root.writes:
            return Output(root.value, slot.views, slot.tracked, unless_contiguous=output(twin))
        return Output(root.value, slot.views, slot.tracked)

    outputs = {key: output(recorder.slot(tensor)) for key, tensor in tensors.items()}

    def convert(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return outputs[id(item)]
        if isinstance(item, SYMBOLIC):
            return recorder.symbols.of(item)
        if item is None or isinstance(item, int | float | complex | str | torch.dtype):
            return item
        raise InputError(
            f"The reference returns a {type(item).__name__}. Return tensors, numbers, or tuples, "
            "lists and dicts of those."
        )

    return map_leaves(result, convert)


def mutation_of(root: Root) -> Mutation:
    """The slices that were written, so that the rest is left alone; or else the whole."""
    assert root.initial is not None
    parts = dict(
        sorted(dict(root.writes).items(), key=root.writes.index)
    )  # each slice's last write
    kinds = [{view.kind for view in views} for views in parts]
    is_whole = any(not each & {"slice", "select", "diagonal"} for each in kinds) and len(parts) > 1
    if (
        is_whole
        or len(parts) > _MOST_PARTS
        or any(each & {"reshape", "contiguous"} for each in kinds)
    ):
        parts = {(): root.value}
    return Mutation(root.initial, list(parts.items()), root.write_is_tracked)
