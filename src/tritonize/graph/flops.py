"""The floating-point operations in one ATen call, by the unit that does them."""

import math
from collections.abc import Callable

import torch

from tritonize.compat.torch_schemas import arrays_of
from tritonize.graph.calls import Call

Flops = dict[str, float]

_PRECISIONS = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int8: "int8",
}


def names(text: str) -> list[str]:
    return text.split()


# The two factors of each matrix product.
FACTORS = {
    **dict.fromkeys(names("mm bmm _int_mm _scaled_mm _grouped_mm"), ("self", "mat2")),
    **dict.fromkeys(names("addmm _addmm_activation _sparse_addmm"), ("mat1", "mat2")),
    **dict.fromkeys(names("baddbmm addbmm"), ("batch1", "batch2")),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
    "dot": ("self", "tensor"),
    "vdot": ("self", "other"),
}
CONVOLUTIONS = names("convolution _convolution")
POOLS = names("avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices")
RECURRENCES = names("_cudnn_rnn mkldnn_rnn_layer")
ATTENTIONS = [
    f"_scaled_dot_product_{kind}"
    for kind in names(
        "flash_attention flash_attention_for_cpu efficient_attention cudnn_attention "
        "fused_attention_overrideable"
    )
]

# For each element of the first operand. An exponential or a comparison counts as one.
PER_ELEMENT = {
    **dict.fromkeys(
        names(
            "sum nansum mean prod max min amax amin argmax argmin cumsum cumprod cummax cummin "
            "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d "
            "hardswish log_sigmoid_forward _prelu_kernel floor_divide rsub"
        ),
        1,
    ),
    **dict.fromkeys(names("aminmax linalg_vector_norm norm"), 2),
    **dict.fromkeys(names("var std var_mean std_mean mse_loss smooth_l1_loss huber_loss"), 3),
    **dict.fromkeys(names("binary_cross_entropy binary_cross_entropy_with_logits"), 4),
    **dict.fromkeys(names("logsumexp logcumsumexp _fused_rms_norm"), 3),
    **dict.fromkeys(names("_softmax _safe_softmax _log_softmax"), 5),
    **dict.fromkeys(names("native_layer_norm native_group_norm"), 5),
    **dict.fromkeys(names("_softmax_backward_data _log_softmax_backward_data"), 3),
    **dict.fromkeys(
        names(
            "native_layer_norm_backward native_group_norm_backward _fused_rms_norm_backward "
            "native_batch_norm_backward cudnn_batch_norm_backward"
        ),
        4,
    ),
    **dict.fromkeys(
        names(
            "embedding_dense_backward avg_pool2d_backward avg_pool3d_backward gelu_backward "
            "_adaptive_avg_pool2d_backward mse_loss_backward native_dropout_backward"
        ),
        1,
    ),
    **dict.fromkeys(
        names(
            "native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit "
            "_native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update"
        ),
        2,
    ),
}

# These move, choose or make values, and do no floating-point arithmetic.
_FREE = set(
    names(
        "clone copy _to_copy cat stack repeat flip roll tril triu where masked_fill masked_select "
        "constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
        "replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle im2col diag_embed "
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d embedding index index_select "
        "gather take index_put _index_put_impl index_copy index_fill scatter masked_scatter "
        "slice_scatter select_scatter diagonal_scatter fill zero zeros ones full eye arange "
        "linspace scalar_tensor zeros_like ones_like full_like new_zeros new_ones new_full "
        "_local_scalar_dense any all nonzero count_nonzero equal complex _conj_physical "
        "repeat_interleave nll_loss_forward nll_loss2d_forward rot90 channel_shuffle put "
        "nll_loss_backward nll_loss2d_backward slice_backward select_backward "
        "max_pool2d_with_indices_backward max_pool3d_with_indices_backward"
    )
)


def flops_of(call: Call) -> Flops | None:
    """None for an op whose arithmetic is not known. Integer arithmetic is free."""
    if call.name in _FREE:
        return {}
    if call.name in _RULES:
        return _RULES[call.name](call)
    if call.pointwise:
        return _plain(call, sum(arrays_of(item)[-1].numel() for item in call.results[:1]))
    if call.name in PER_ELEMENT:
        return _plain(call, PER_ELEMENT[call.name] * arrays_of(call.first)[-1].numel())
    return None


def _plain(call: Call, count: float, complex_factor: int = 2) -> Flops:
    """Half types compute in fp32."""
    for tensor in [*call.results[:1], *call.tensors.values()]:
        if tensor.is_floating_point() or tensor.is_complex():
            unit = "fp64" if tensor.dtype.to_real() == torch.float64 else "fp32"
            return {unit: count * (complex_factor if tensor.is_complex() else 1)}
    return {}


def _on_matrix_unit(operand: torch.Tensor, count: float, kind: str = "matmul") -> Flops:
    dtype = operand.dtype.to_real()
    precision = "fp8" if dtype.is_floating_point and dtype.itemsize == 1 else _PRECISIONS.get(dtype)
    if precision == "fp32":
        precision = fp32_precision(operand.device.type, kind)
    return {f"matmul {precision}": count * (4 if operand.is_complex() else 1)} if precision else {}


def fp32_precision(device_type: str, kind: str) -> str:
    """What PyTorch's flags let a "matmul", "conv" or "rnn" round its fp32 operands to."""
    on_gpu = torch.backends.cuda if kind == "matmul" else torch.backends.cudnn
    backend = on_gpu if device_type == "cuda" else torch.backends.mkldnn
    allowed = getattr(backend, kind).fp32_precision
    return allowed if allowed in ("tf32", "bf16") else "fp32"


def _product(call: Call) -> Flops | None:
    left, right = (call[name] for name in FACTORS[call.name])
    columns = right.shape[-1] if right.dim() > 1 else 1
    sparse = [factor.layout != torch.strided for factor in (left, right)]
    if all(sparse):
        return None
    if any(sparse):
        entries = arrays_of(left if sparse[0] else right)[-1].numel()
        return _plain(call, 2 * entries * (columns if sparse[0] else left.shape[-2]), 4)
    count = 2 * left.numel() * columns
    if call.arguments.get("offs") is not None:
        if left.dim() == 3:  # the groups share out the columns
            count /= left.shape[0]
        count *= grouped_share(call)[0]
    return _plain(call, count, 4) if right.dim() == 1 else _on_matrix_unit(left, count)


def grouped_share(call: Call) -> tuple[float, float]:
    """Of a grouped product: the share of the divided axis in some group, and of groups in use."""
    ends, left, right = call["offs"].tolist(), call["self"], call["mat2"]
    extent = right.shape[-1] if left.dim() == 3 else left.shape[0 if right.dim() == 3 else 1]
    return ends[-1] / extent, len(set(ends) - {0}) / len(ends)


def _convolution(call: Call) -> Flops:
    batch, (outer, inner, *_) = call.first.shape[0], call["weight"].shape
    return _on_matrix_unit(call["weight"], 2 * batch * outer * inner * call.windows[1], "conv")


def _convolution_backward(call: Call) -> Flops:
    """The gradients of the input and of the weight each cost what the convolution does."""
    arguments = {name: item for name, item in call.arguments.items() if name != "grad_output"}
    forward = Call("convolution", arguments, [call["grad_output"]], False, False)
    return {unit: n * sum(call["output_mask"][:2]) for unit, n in _convolution(forward).items()}


def _pool(call: Call) -> Flops:
    rank = int(call.name.partition("pool")[2][0])
    return _plain(call, math.prod(call.first.shape[:-rank]) * call.windows[1])


def _attention(call: Call) -> Flops:
    query, value = call["query"], call["value"]
    pairs = math.prod(query.shape[:-1]) * value.shape[-2] * call.attended
    products = _on_matrix_unit(query, 2 * pairs * (query.shape[-1] + value.shape[-1]))
    return products | _plain(call, PER_ELEMENT["_softmax"] * pairs)


def _attention_backward(call: Call) -> Flops:
    """Four products for the forward pass's two. To compute the scores again is a choice."""
    return {unit: count * (1 + ("matmul" in unit)) for unit, count in _attention(call).items()}


def _recurrence(call: Call) -> Flops:
    """Each token meets each weight matrix once."""
    weights = call.arguments.get("weight") or [call["weight0"], call["weight1"]]
    entries = sum(weight.numel() for weight in weights if weight.dim() == 2)
    return _on_matrix_unit(call.first, 2 * math.prod(call.first.shape[:-1]) * entries, "rnn")


def _fft(call: Call) -> Flops:
    """5 n log2 n for each transform, and half of that if one side is real."""
    signal = call.results[0] if call.name == "_fft_c2r" else call.first
    points = math.prod(signal.shape[axis] for axis in call["dim"])
    factor = 5 if call.name == "_fft_c2c" else 2.5
    return _plain(call, factor * signal.numel() * math.log2(points), 1)


def _for_each(name: str) -> Callable[[Call], Flops]:
    return lambda call: _plain(call, call[name].numel())


_RULES: dict[str, Callable[[Call], Flops | None]] = {
    **dict.fromkeys(FACTORS, _product),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(POOLS, _pool),
    **dict.fromkeys(RECURRENCES, _recurrence),
    **dict.fromkeys(ATTENTIONS, _attention),
    **{f"{name}_backward": _attention_backward for name in ATTENTIONS},
    "convolution_backward": _convolution_backward,
    **dict.fromkeys(names("_fft_c2c _fft_r2c _fft_c2r"), _fft),
    **dict.fromkeys(names("scatter_add scatter_reduce"), _for_each("index")),
    **dict.fromkeys(names("index_add index_reduce"), _for_each("source")),
}
