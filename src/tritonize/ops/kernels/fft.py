# mypy: allow-untyped-defs
"""Fourier transforms of any length. Each must read and write every point once.

A power of two up to FFT_ON_CHIP takes one kernel, and a longer one a pass through memory for each
factor of about 1,024. Any other length is a convolution with a chirp, as Bluestein showed.
"""

import functools
import math

import torch
import triton
import triton.language as tl

from tritonize.ops.kernels.fft_device import (
    fft_chirp,
    fft_conjugate,
    fft_filter_pairs,
    fft_load,
    fft_on_chip,
    fft_places,
    fft_read,
    fft_times,
    fft_write,
)
from tritonize.ops.kernels.tables import cached_table
from tritonize.runtime.launcher import launch
from tritonize.runtime.plans import Config

FFT_ON_CHIP = 16384

# Each variant takes seconds to compile, so there are none for what would not make it quicker.
FFT_ANY = [
    *("groups", "rows", "n", "x_count", "out_count", "filter_count"),
    *("x_group", "x_row", "out_group", "out_row", "filter_group", "filter_row"),
]
FFT_UNALIGNED = ["x_ptr", "out_ptr", "filter_ptr", "chirp_ptr", "x_step", "out_step", "filter_step"]


@triton.jit
def fft_filter(
    z,
    ptr,
    step,
    turn_ptr,
    at,
    inside,
    count,
    N: tl.constexpr,
    PAIRS: tl.constexpr,
    ACROSS: tl.constexpr,
):
    low = fft_read(ptr, step, at, inside, count, 2 * N, PAIRS)
    if PAIRS:
        high = fft_read(ptr, step, at + N, inside, count, 2 * N, True)
        z = fft_filter_pairs(z, low, high, fft_load(turn_ptr, at), N, ACROSS)
    else:
        z = fft_times(z, low)
    return z


@triton.jit(do_not_specialize=FFT_ANY, do_not_specialize_on_alignment=FFT_UNALIGNED)
def fft_rows(
    x_ptr,
    out_ptr,
    filter_ptr,
    chirp_ptr,
    twiddle_ptr,
    groups,
    rows,
    N: tl.constexpr,
    x_group,
    x_row,
    x_step,
    out_group,
    out_row,
    out_step,
    filter_group,
    filter_row,
    filter_step,
    n,
    x_count,
    out_count,
    filter_count,
    INVERSE: tl.constexpr,
    HERMITIAN: tl.constexpr,
    FILTER: tl.constexpr,
    CHIRP: tl.constexpr,
    ACROSS: tl.constexpr,
    scale,
    LEGS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Transforms ROWS whole rows. With FILTER it multiplies them by that, and transforms back.

    A filter that is not Bluestein's is for real rows, whose 2N points go in pairs.
    """
    PAIRS: tl.constexpr = FILTER and not CHIRP
    row, at = fft_places(LEGS, ROWS, N, ACROSS)
    tiles = tl.cdiv(rows, ROWS)
    group = (tl.program_id(0) // tiles).to(tl.int64)
    row += (tl.program_id(0) % tiles).to(tl.int64) * ROWS
    x_ptr += group * x_group + row * x_row
    out_ptr += group * out_group + row * out_row
    filter_ptr += group * filter_group + row * filter_row
    inside = row < rows

    if PAIRS:
        even, _ = fft_read(x_ptr, x_step, 2 * at, inside, x_count, n, False)
        odd, _ = fft_read(x_ptr, x_step, 2 * at + 1, inside, x_count, n, False)
        z = even, odd
    else:
        z = fft_read(x_ptr, x_step, at, inside, x_count, n, HERMITIAN)
    z = fft_chirp(fft_conjugate(z, INVERSE), chirp_ptr, at, n, CHIRP)
    gains = filter_ptr, filter_step, chirp_ptr, at, inside, filter_count
    # The way back is the way there, between two conjugations.
    if FILTER and LEGS == 32:  # Two copies of this transform would take half a minute to compile.
        for back in range(2):
            z = fft_on_chip(z, twiddle_ptr + back * tl.program_id(1), N, ACROSS, ACROSS)
            if back == 0:
                z = fft_filter(z, *gains, N, PAIRS, ACROSS)
            z = fft_conjugate(z)
    elif FILTER:
        z = fft_on_chip(z, twiddle_ptr, N, ACROSS, ACROSS)
        z = fft_filter(z, *gains, N, PAIRS, ACROSS)
        twiddle_ptr += tl.program_id(1)  # 0, but it stops the twiddles from being kept in registers
        z = fft_conjugate(fft_on_chip(fft_conjugate(z), twiddle_ptr, N, ACROSS, ACROSS))
    else:
        z = fft_on_chip(z, twiddle_ptr, N, ACROSS, ACROSS)
    z = fft_chirp(z, chirp_ptr, at, n, CHIRP)
    if PAIRS:
        fft_write(out_ptr, out_step, 2 * at, inside, out_count, z, scale)
        fft_write(out_ptr, out_step, 2 * at + 1, inside, out_count, z[1:], scale)
    else:
        fft_write(out_ptr, out_step, at, inside, out_count, fft_conjugate(z, INVERSE), scale)


@triton.jit(do_not_specialize=FFT_ANY, do_not_specialize_on_alignment=FFT_UNALIGNED)
def fft_pass(
    x_ptr,
    out_ptr,
    filter_ptr,
    chirp_ptr,
    twiddle_ptr,
    twist_ptr,
    groups,
    rows,
    N: tl.constexpr,
    DONE: tl.constexpr,
    RADIX: tl.constexpr,
    x_group,
    x_row,
    x_step,
    out_group,
    out_row,
    out_step,
    filter_group,
    filter_row,
    filter_step,
    n,
    x_count,
    out_count,
    filter_count,
    INVERSE: tl.constexpr,
    HERMITIAN: tl.constexpr,
    FILTER: tl.constexpr,
    CHIRP: tl.constexpr,
    BACK: tl.constexpr,
    scale,
    LEGS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """One pass over a long row: from transforms of DONE points each to RADIX times as many.

    The passes do what `fft_rows` does. BACK marks those that follow the filter.
    """
    OPENS: tl.constexpr = DONE == 1 and not BACK
    ENDS: tl.constexpr = DONE * RADIX == N
    TILES: tl.constexpr = N // RADIX // ROWS
    whole = (tl.program_id(0) // TILES).to(tl.int64)
    group, row = whole // rows, whole % rows
    first = tl.program_id(0) % TILES * ROWS
    x_ptr += group * x_group + row * x_row
    out_ptr += group * out_group + row * out_row
    filter_ptr += group * filter_group + row * filter_row

    column, point = fft_places(LEGS, ROWS, RADIX, True)
    at = first + column + point * (N // RADIX)
    z = fft_read(x_ptr, x_step, at, True, x_count, n, HERMITIAN and OPENS)
    z = fft_chirp(fft_conjugate(z, INVERSE and OPENS), chirp_ptr, at, n, CHIRP and OPENS)
    if DONE > 1:  # Each twiddle is a product of two, which keeps their table small.
        twist_ptr += first % DONE + column
        by_leg = fft_load(twist_ptr, tl.arange(0, LEGS)[:, None] * DONE)
        by_lane = fft_load(twist_ptr, (LEGS + tl.arange(0, point.shape[1])[None, :] // ROWS) * DONE)
        z = fft_times(z, fft_times(by_lane, by_leg))
    z = fft_on_chip(z, twiddle_ptr, RADIX, True, DONE > 1)

    column, point = fft_places(LEGS, ROWS, RADIX, DONE > 1)
    at = first // DONE * DONE * RADIX + first % DONE + point * DONE
    at += column if DONE > 1 else column * RADIX
    if ENDS and FILTER and not BACK:
        gain = fft_read(filter_ptr, filter_step, at, True, filter_count, N, not CHIRP)
        z = fft_conjugate(fft_times(z, gain))
    elif ENDS:
        z = fft_conjugate(fft_chirp(fft_conjugate(z, BACK), chirp_ptr, at, n, CHIRP), INVERSE)
    fft_write(out_ptr, out_step, at, True, out_count, z, scale)


def fft_leg_count(size: int) -> int:
    """The points that a thread holds.

    32 save an exchange where few rows fit on chip at once. Four threads to a row fill a sector.
    """
    return 32 if size > 4096 else min(max(size // 4, 2), 16, size)


def fft_config(size: int, rows: int) -> Config:
    legs = fft_leg_count(size)
    warps = rows * size // legs // (64 if torch.version.hip else 32)
    return {"LEGS": legs, "ROWS": rows, "num_warps": max(warps, 1)}


def plan_fft_rows(
    width: int, groups: int, rows: int, size: int, **tuned: int
) -> tuple[int, Config]:
    config = fft_config(size, tuned.get("ROWS") or max(128 * fft_leg_count(size) // size, 1))
    return groups * triton.cdiv(rows, config["ROWS"]), config


def plan_fft_pairs(
    width: int, groups: int, rows: int, size: int, **tuned: int
) -> tuple[int, Config]:
    """Left alone, ptxas loads all the gains at once, and too few programs then fit side by side."""
    programs, config = plan_fft_rows(width, groups, rows, size, **tuned)
    if config["LEGS"] == 16 and config["num_warps"] <= 16 and not torch.version.hip:
        config["maxnreg"] = 128
    return programs, config


def plan_fft_pass(
    width: int, groups: int, rows: int, size: int, done: int, radix: int, **tuned: int
) -> tuple[int, Config]:
    config = fft_config(radix, tuned.get("ROWS") or min(4096 // radix, 16))
    return groups * rows * (size // radix // config["ROWS"]), config


def fft_roots(numerators: torch.Tensor, denominators: torch.Tensor | int) -> torch.Tensor:
    """exp(-2 pi i numerators / denominators), rounded once."""
    angles = -2 * math.pi * (numerators % denominators).double() / denominators
    return torch.stack([angles.cos(), angles.sin()], -1).float().view(torch.int64)[..., 0]


def fft_twiddles(size: int, device: torch.device) -> torch.Tensor:
    """For the pass that finds transforms of `done` points, leg r's are from `r * done` on."""
    at, legs = torch.arange(size, device=device), fft_leg_count(size)
    done = legs ** (at[:, None] >= legs ** torch.arange(1, 4, device=device)).sum(1)
    return fft_roots(at // done * (at % done), (legs * done).clamp(max=size))


def fft_twists(done: int, radix: int, device: torch.device) -> torch.Tensor:
    """The twiddles between two passes through memory: a row for each leg, then for each lane."""
    points, lanes = torch.arange(radix, device=device), radix // fft_leg_count(radix)
    points = torch.cat([points[::lanes], points[:lanes]])
    return fft_roots(points[:, None] * torch.arange(done, device=device), done * radix)


def fft_half_turn(size: int, device: torch.device) -> torch.Tensor:
    return fft_roots(torch.arange(size, device=device), 2 * size)


def fft_chirps(n: int, size: int, device: torch.device) -> torch.Tensor:
    """The chirp; and the spectrum of its conjugate, laid around a circle of `size` points."""
    at = torch.arange(size, device=device)
    squares = torch.minimum(at, size - at) ** 2
    around = fft_roots(-squares, 2 * n) * (squares < n * n)
    spectrum = fft_dft(around.view(torch.complex64), size, 0, size)
    return torch.stack([fft_roots(squares, 2 * n), spectrum.view(torch.int64)])


@functools.lru_cache(4096)
def fft_layout(
    shape: tuple[int, ...], *given: tuple[int, ...]
) -> tuple[tuple[int, int], list] | None:
    """The leading dimensions merged into two, and each tensor's strides; None if too many."""
    sizes, strides = [1, 1], [(0,) * len(given)] * 2
    *leading, along = zip(*given, strict=True)
    for size, steps in zip(shape, leading, strict=False):
        if len(sizes) > 2 and strides[-1] == tuple(size * step for step in steps):
            sizes[-1], strides[-1] = sizes[-1] * size, steps
        elif size != 1:
            sizes, strides = [*sizes, size], [*strides, steps]
    if len(sizes) > 4:
        return None
    return (sizes[-2], sizes[-1]), list(zip(*strides[-2:], along, strict=True))


def fft_run(
    x: torch.Tensor,
    out: torch.Tensor,
    n: int,
    inverse: bool,
    hermitian: bool,
    scale: float,
    spectrum: torch.Tensor | None = None,
) -> None:
    """Transform the last dimension of `x` into `out`. With a `spectrum`, n is a power of two."""
    if n > 2**29:  # Places in a row are 32-bit, and Bluestein's rows are up to twice as long.
        raise RuntimeError(f"a transform's length n must be at most 2**29, not {n}")
    device, size, chirp = x.device, n, n & (n - 1) != 0
    tensors = [x, out] if spectrum is None else [x, out, spectrum]
    tensors = [t.view(torch.int64) if t.is_complex() else t for t in tensors]
    if (layout := fft_layout(x.shape, *[t.stride() for t in tensors])) is None:
        if not x.numel():  # It counts as contiguous whatever its strides.
            tensors[0] = tensors[0].new_empty(x.shape)
        tensors = [t if k == 1 else t.contiguous() for k, t in enumerate(tensors)]
        layout = fft_layout(x.shape, *[t.stride() for t in tensors])
    if layout is None:  # The transform's dimension is in the middle of `out`, and not of `x`.
        whole = torch.empty_like(out, memory_format=torch.contiguous_format)
        fft_run(x, whole, n, inverse, hermitian, scale, spectrum)
        out.copy_(whole)
        return
    batch, strides = layout
    if chirp:
        size = triton.next_power_of_2(2 * n - 1)
        chirps, gains = cached_table(fft_chirps, n, size, device)
        tensors, strides = [*tensors, gains, chirps], [*strides, (0, 0, 1)]
    elif spectrum is not None and n <= FFT_ON_CHIP:  # Twice as long would fit, but spill.
        size = n // 2
        tensors.append(cached_table(fft_half_turn, size, device))
    filtered = chirp or spectrum is not None
    source, target, gains, chirps = (*tensors, tensors[1], tensors[1])[:4]
    strides = [*strides, (0, 0, 1)][:3]
    counts = x.shape[-1] if hermitian else min(x.shape[-1], n), out.shape[-1]
    flags = (gains.shape[-1], inverse, hermitian, filtered, chirp)
    scale = scale / max(size, n) if filtered else scale
    dtypes = x.dtype, out.dtype, gains.dtype
    if size <= FFT_ON_CHIP:
        pointers = (source, target, gains, chirps, cached_table(fft_twiddles, size, device))
        ints = (
            *strides[0],
            *strides[1],
            *strides[2],
            n,
            *counts,
            *flags,
            strides[0][1] == 1 < strides[0][2],
        )
        plan = plan_fft_pairs if size < n else plan_fft_rows
        launch(fft_rows, plan, pointers, (*batch, size), ints, (scale,), dtypes)
        return

    bits = size.bit_length() - 1
    passes = triton.cdiv(bits, 10)
    radices = [1 << (bits + k) // passes for k in range(passes)]
    steps = [(back, k) for back in range(1 + filtered) for k in range(passes)]
    source_strides, source_count = strides[0], counts[0]
    for back, k in steps:
        done, radix = math.prod(radices[:k]), radices[k]
        if (back, k) == steps[-1]:
            result, result_strides, result_count, factor = target, strides[1], counts[1], scale
        else:
            result = torch.empty((*batch, size), dtype=torch.int64, device=device)
            result_strides, result_count, factor = result.stride(), size, 1.0
        tables = (
            cached_table(fft_twiddles, radix, device),
            cached_table(fft_twists, done, radix, device),
        )
        given = (source, result, gains, chirps, *tables)
        ints = (
            *source_strides,
            *result_strides,
            *strides[2],
            n,
            source_count,
            result_count,
            *flags,
        )
        extents = (*batch, size, done, radix)
        launch(fft_pass, plan_fft_pass, given, extents, (*ints, back == 1), (factor,), dtypes)
        source, source_strides, source_count = result, result_strides, size


def fft_dft(
    x: torch.Tensor,
    n: int,
    dim: int,
    count: int,
    inverse: bool = False,
    scale: float = 1.0,
    hermitian: bool = False,
    real: bool = False,
) -> torch.Tensor:
    """The first `count` points, times `scale`, of the transform of `x` cut or padded to `n`.

    `hermitian` takes x for the first half of a real signal's spectrum. `real` keeps the real part.
    """
    shape = list(x.shape)
    shape[dim] = count
    out = x.new_empty(shape, dtype=torch.float32 if real else torch.complex64)
    if out.numel():
        x = x.resolve_conj().resolve_neg()
        if dim % x.ndim == x.ndim - 1:
            fft_run(x, out, n, inverse, hermitian, scale)
        else:
            fft_run(x.movedim(dim, -1), out.movedim(dim, -1), n, inverse, hermitian, scale)
    return out


def fft_convolve(x: torch.Tensor, spectrum: torch.Tensor, n: int, count: int) -> torch.Tensor:
    """The first `count` points of `irfft(rfft(x, n) * spectrum, n)`."""
    if n & (n - 1) or n == 1:
        product = fft_dft(x, n, -1, n // 2 + 1) * spectrum
        return fft_dft(product, n, -1, count, True, 1 / n, hermitian=True, real=True)
    batch = (
        x.shape[:-1]
        if spectrum.ndim == 1
        else torch.broadcast_shapes(x.shape[:-1], spectrum.shape[:-1])
    )
    out = x.new_empty((*batch, count))
    if out.numel():
        x, spectrum = (t.resolve_conj().resolve_neg().expand(*batch, -1) for t in (x, spectrum))
        fft_run(x, out, n, False, False, 1.0, spectrum)
    return out
