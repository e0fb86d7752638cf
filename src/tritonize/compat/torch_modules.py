"""Where an `nn.Module` keeps its parts. These read its `__dict__`, so no hook of its own runs."""

import contextlib
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import nn

CHILDREN = "_modules"
"""The key of its submodules, with those that are None or stand twice."""
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
"""The keys of its hooks, which every call reads."""
NO_MASK_DETECTION = (
    nn.modules.transformer,
    "_detect_is_causal_mask",
    lambda mask, is_causal=None, size=None: is_causal is True,
)
"""A patch. A transformer reads its mask only to see whether a quicker kernel would do."""
BATCH_CHECK = (nn.functional, "_verify_batch_size")
"""Where batch and group norm refuse a single value for each channel."""


def attribute_tables(state: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """Where its plain attributes, its parameters and its buffers are, by name."""
    return state, state["_parameters"], state["_buffers"]


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile`, its own `compile()` or TorchScript."""
    state = vars(module)
    is_wrapper = isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in state[CHILDREN]
    return is_wrapper or state.get("_compiled_call_impl") is not None


def listed_weights(state: dict[str, Any], name: str) -> list[str] | None:
    """If `name` is the list in which an RNN holds its parameters again, their names."""
    return state.get("_flat_weights_names") if name == "_flat_weights" else None


def is_reparametrizing(frame: FrameType | None) -> bool:
    """Whether it is a hook such as `weight_norm`'s, which computes a weight before each call."""
    return bool(frame and frame.f_globals.get("__name__", "").startswith("torch.nn.utils."))


def computed_weights(module: nn.Module) -> set[str]:
    """The attributes that its hooks of that kind compute."""
    return {
        getattr(hook, "_tensor_name", None) or getattr(hook, "name", "")
        for hook in vars(module)["_forward_pre_hooks"].values()
        if type(hook).__module__.startswith("torch.nn.utils.")
    }


def without_refreshing_weights() -> contextlib.AbstractContextManager[Any]:
    """An RNN leaves that list as it is."""
    return mock.patch.object(nn.RNNBase, "_update_flat_weights", lambda part: None)
