"""Recurrent cells, restated as two products and the elementwise work that follows them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from tritonize.compat.fake import Op

aten = torch.ops.aten
Gates = Sequence[Tensor]


def _cell(
    count: int,
    step: Callable[..., Any],
    x: Tensor,
    state: Tensor | Sequence[Tensor],
    x_weight: Tensor,
    hidden_weight: Tensor,
    x_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Any:
    """`step` takes the `count` gates from the input, those from the state, and the state."""
    states = [state] if isinstance(state, Tensor) else state
    (batch, features), width = x.shape, states[0].shape[-1]
    shapes = [
        *((each, (batch, width)) for each in states),
        (x_weight, (count * width, features)),
        (hidden_weight, (count * width, width)),
        *((bias, (count * width,)) for bias in (x_bias, hidden_bias) if bias is not None),
    ]
    if any(tuple(tensor.shape) != shape for tensor, shape in shapes):
        return NotImplemented
    products = linear(x, x_weight, x_bias), linear(states[0], hidden_weight, hidden_bias)
    return step(*(each.unflatten(1, (count, width)).unbind(1) for each in products), *states)


def _plain(
    activation: Callable[[Tensor], Tensor], from_x: Gates, from_hidden: Gates, hidden: Tensor
) -> Tensor:
    return activation(from_x[0] + from_hidden[0])


def _gru(from_x: Gates, from_hidden: Gates, hidden: Tensor) -> Tensor:
    reset, update = (torch.sigmoid(from_x[k] + from_hidden[k]) for k in (0, 1))
    new = torch.tanh(from_x[2] + reset * from_hidden[2])
    return new + update * (hidden - new)


def _lstm(from_x: Gates, from_hidden: Gates, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    admit, forget, new, show = map(torch.add, from_x, from_hidden)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


CELLS: dict[Op, Callable[..., Any]] = {
    aten.rnn_tanh_cell.default: functools.partial(_cell, 1, functools.partial(_plain, torch.tanh)),
    aten.rnn_relu_cell.default: functools.partial(_cell, 1, functools.partial(_plain, torch.relu)),
    aten.gru_cell.default: functools.partial(_cell, 3, _gru),
    aten.lstm_cell.default: functools.partial(_cell, 4, _lstm),
}
