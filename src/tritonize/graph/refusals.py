"""What a graph cannot express, and what the user can do about it."""

from tritonize.compat import fake
from tritonize.errors import InputError
from tritonize.problem.errors import shown, user_error, user_line


class RefusalError(Exception):
    """Raised through the user's code, so that its traceback gives their line."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause}.", advice)


class BranchOnValueError(RefusalError):
    def __init__(self) -> None:
        super().__init__(
            "Python reads a tensor's value here, so the code has no single graph",
            "Choose with torch.where, or move the branch out and optimize each side on its own. "
            "Take a size from a shape or an argument.",
        )


class LeavesDeviceError(RefusalError):
    def __init__(self, device: str = "cpu") -> None:
        place = "the CPU" if device == "cpu" else f'the device "{device}"'
        super().__init__(
            f"this moves a tensor to {place}, where no kernel can follow",
            "Return the tensor, and move it in the caller.",
        )


class UnsupportedWriteError(RefusalError):
    advice = "Return a new tensor, or update a plain view of an argument in place."

    def __init__(self, what: str) -> None:
        cause = f"the reference {what}, which a generated file would not repeat"
        super().__init__(cause, self.advice)


class AssignmentError(UnsupportedWriteError):
    advice = (
        "Return the value, or let it replace a tensor of the same shape and dtype. "
        "With --backward, update that in place."
    )

    def __init__(self, path: str) -> None:
        super().__init__(f"assigns to {path}")


class LazyLayerError(RefusalError):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"{path} is a lazy layer, whose parameters have no shape yet",
            "Use the ordinary layer with its sizes, such as nn.Linear for nn.LazyLinear.",
        )


class GradientWriteError(RefusalError):
    def __init__(self) -> None:
        super().__init__(
            "the gradient writes to a view that no kernel can follow, such as a slice whose "
            "bounds come from a tensor",
            "Multiply by a mask in its place, or take the view in the caller.",
        )


class SparseGradientError(RefusalError):
    def __init__(self) -> None:
        super().__init__(
            "a gradient would pass through a sparse matrix, which --backward does not take",
            "Call tritonize.ops.spmv in the caller: it has the vector's gradient.",
        )


class SparseUseError(RefusalError):
    def __init__(self) -> None:
        super().__init__(
            "this uses a sparse matrix for something other than a product with a vector",
            "Do that in the caller. torch.mv, addmv and @ are taken, with the matrix on the left.",
        )


def explained(error: BaseException) -> InputError:
    refusal = BranchOnValueError() if isinstance(error, fake.ValueNeeded) else error
    if not isinstance(refusal, RefusalError):
        advice = "Make it run on the example inputs, using PyTorch ops only."
        return user_error(error, "running the reference", advice)
    cause, advice = refusal.args
    if place := user_line(error):
        file, number, line = place
        return InputError("\n".join([f"{shown(file)}:{number}: {cause}", f"    {line}", advice]))
    return InputError(f"{cause.capitalize()} {advice}")
