"""Record an LSTM, a GRU or an RNN as one call. On fake tensors PyTorch would run every step."""

import math
from typing import TYPE_CHECKING, Any

import torch

from tritonize.compat.fake import Op
from tritonize.graph.nodes import leaves

if TYPE_CHECKING:
    from tritonize.graph.recorder import Recorder

RECURRENT = ("lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input")


def recurred(recorder: "Recorder", op: Op, args: dict[str, Any]) -> tuple[torch.Tensor, ...] | None:
    """The sequence and the last states. The call itself checks the sizes, when it runs."""
    x, states = args["input"], list(leaves(args["hx"]))
    if torch.is_autocast_enabled(x.device.type):  # It casts inside, where that cannot be seen.
        return None
    width = states[0].shape[-1] * (2 if args["bidirectional"] else 1)

    def result(*shape: Any) -> torch.Tensor:
        strides = [math.prod(shape[dim + 1 :]) for dim in range(3)]
        return recorder.world.tensor(shape, strides, x.dtype, x.device)

    first, second = x.shape[:2]
    sequence = result(first, second, width)
    if args["batch_first"]:  # It is computed with time outermost, and turned.
        sequence = recorder.world.tensor(
            sequence.shape, [width, first * width, 1], x.dtype, x.device
        )
    results = (sequence, *(result(*state.shape) for state in states))
    recorder.record(op.__name__, args, results, op).returns_sequence = True
    return results
