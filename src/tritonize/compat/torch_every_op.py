"""See every op that would do work on a GPU, whoever defined it."""

from typing import Any

from torch._library.custom_ops import _maybe_get_opdef

from tritonize.compat.torch_modes import OpMode


class EveryOpMode(OpMode):
    """Calls `handle` for compiled extensions too. An op that is written in Python just runs."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if _maybe_get_opdef(func) is None:
            return self.handle(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))
