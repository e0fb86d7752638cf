# mypy: allow-untyped-defs, disable-error-code="assignment, misc"
"""Stockham's FFT on chip.

A complex number is a pair of tensors, and travels through memory as one int64. A tensor is LEGS
legs by the threads: leg k has a row's points from k N / LEGS on, one to a thread. So a butterfly
needs no other thread, and data is exchanged only between passes. All legs share one load, since the
time to compile grows with the loads times the square of the arithmetic.
"""

import math

import triton
import triton.language as tl


@triton.constexpr_function
def fft_cosine(k, n):
    return math.cos(2 * math.pi * k / n)


@triton.constexpr_function
def fft_log2(n):
    return n.bit_length() - 1


@triton.jit
def fft_times(a, b):
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@triton.jit
def fft_spread(ptr, at):
    """`ptr + at`, of which each thread gets one in every leg.

    Triton lays threads along the axis that it takes for contiguous. It cannot make wider accesses
    of that, since it is told of no alignment.
    """
    pointers = tl.multiple_of(ptr + at, [1, 1])
    return tl.max_contiguous(pointers, [1, min(2, pointers.shape[1])])


@triton.jit
def fft_load(ptr, at, mask=True, ONCE: tl.constexpr = False):
    # The twiddles of the longest rows stay in L1 only if the rows themselves go past it.
    CROWDED: tl.constexpr = at.shape[0] == 32
    CACHE: tl.constexpr = ".cg" if CROWDED and ONCE else ""
    EVICT: tl.constexpr = "evict_last" if CROWDED and not ONCE else ""
    value = tl.load(fft_spread(ptr, at), mask, 0, cache_modifier=CACHE, eviction_policy=EVICT)
    if ptr.dtype.element_ty == tl.int64:
        real, imag = value.to(tl.int32), (value >> 32).to(tl.int32)
        z = real.to(tl.float32, bitcast=True), imag.to(tl.float32, bitcast=True)
    else:
        z = value, tl.zeros_like(value)
    return z


@triton.jit
def fft_read(ptr, stride, at, inside, count, n, HERMITIAN: tl.constexpr):
    """Point `at` of a row that holds `count` points, or the first half of a symmetric `n`."""
    if HERMITIAN:
        mirrored, inside = 2 * at > n, inside & (at < n)
        at = tl.where(mirrored, n - at, at)
    real, imag = fft_load(ptr, at.to(tl.int64) * stride, inside & (at < count), True)
    if HERMITIAN:
        imag = tl.where((at == 0) | (2 * at == n), 0.0, tl.where(mirrored, -imag, imag))
    return real, imag


@triton.jit
def fft_write(ptr, stride, at, inside, count, z, scale):
    value = z[0] * scale
    if ptr.dtype.element_ty == tl.int64:
        imag = (z[1] * scale).to(tl.uint32, bitcast=True).to(tl.int64)
        value = value.to(tl.uint32, bitcast=True).to(tl.int64) | (imag << 32)
    pointers, inside = fft_spread(ptr, at.to(tl.int64) * stride), inside & (at < count)
    tl.store(pointers, value, inside, cache_modifier=".cg" if at.shape[0] == 32 else "")


@triton.jit
def fft_conjugate(z, WANTED: tl.constexpr = True):
    return z[0], -z[1] if WANTED else z[1]


@triton.jit
def fft_chirp(z, chirp_ptr, at, n, WANTED: tl.constexpr):
    if WANTED:
        z = fft_times(z, fft_load(chirp_ptr, at, at < n))
    return z


@triton.jit
def fft_turn(z, K: tl.constexpr):
    """Clockwise, by K 32nds of a circle."""
    if K == 8:
        z = z[1], -z[0]
    elif K:
        cos, sin = fft_cosine(K, 32), fft_cosine(K - 8, 32)
        z = z[0] * cos + z[1] * sin, z[1] * cos - z[0] * sin
    return z


@triton.jit
def fft_legs(part):
    """The rows of a tensor, each in a variable of its own. No data moves."""
    legs = (part.T,)
    for _ in tl.static_range(fft_log2(part.shape[0])):
        evens, odds = (), ()
        for k in tl.static_range(len(legs)):
            even, odd = tl.split(legs[k].reshape(part.shape[1], legs[k].shape[1] // 2, 2))
            evens += (even,)
            odds += (odd,)
        legs = evens + odds
    return legs


@triton.jit
def fft_stacked(legs):
    for _ in tl.static_range(fft_log2(len(legs))):
        pairs = ()
        for k in tl.static_range(len(legs) // 2):
            pair = tl.join(legs[k], legs[k + len(legs) // 2])
            pairs += (pair.reshape(pair.shape[0], 2 * pair.shape[1]),)
        legs = pairs
    return legs[0].T


@triton.jit
def fft_butterflies(z, RADIX: tl.constexpr):
    """Transforms of RADIX points each, across evenly spaced legs."""
    HALF: tl.constexpr = z[0].shape[0] // 2
    APART: tl.constexpr = z[0].shape[0] // RADIX
    real, imag = fft_legs(z[0]), fft_legs(z[1])
    for step in tl.static_range(fft_log2(RADIX)):
        new_real, new_imag = (), ()
        for first in tl.static_range(0, HALF, APART << step):
            low_real, low_imag = (), ()
            for k in tl.static_range(first, first + (APART << step)):
                b = fft_turn((real[k + HALF], imag[k + HALF]), (k - first) // APART * (16 >> step))
                new_real += (real[k] + b[0],)
                new_imag += (imag[k] + b[1],)
                low_real += (real[k] - b[0],)
                low_imag += (imag[k] - b[1],)
            new_real, new_imag = new_real + low_real, new_imag + low_imag
        real, imag = new_real, new_imag
    return fft_stacked(real), fft_stacked(imag)


@triton.jit
def fft_places(LEGS: tl.constexpr, ROWS: tl.constexpr, N: tl.constexpr, ACROSS: tl.constexpr):
    """Each thread's row, and the point that it holds of each leg.

    Neighbouring threads take neighbouring points, or with ACROSS, neighbouring rows.
    """
    LANES: tl.constexpr = N // LEGS
    thread = tl.arange(0, ROWS * LANES)[None, :]
    row, lane = (thread % ROWS, thread // ROWS) if ACROSS else (thread // LANES, thread % LANES)
    return row, lane + tl.arange(0, LEGS)[:, None] * LANES


@triton.jit
def fft_exchange(
    part, DONE: tl.constexpr, N: tl.constexpr, WAS_ACROSS: tl.constexpr, ACROSS: tl.constexpr
):
    """The results of a pass, moved to the threads that need them for the next."""
    LEGS: tl.constexpr = part.shape[0]
    ROWS: tl.constexpr = part.numel // N
    if WAS_ACROSS:
        rows = part.reshape(LEGS, N // DONE, DONE // LEGS, ROWS).permute(3, 1, 0, 2)
    else:
        rows = part.reshape(LEGS, ROWS, N // DONE, DONE // LEGS).permute(1, 2, 0, 3)
    rows = rows.reshape(ROWS, LEGS, N // LEGS)
    return (rows.permute(1, 2, 0) if ACROSS else rows.permute(1, 0, 2)).reshape(part.shape)


@triton.jit
def fft_next_pass(
    z, twiddle_ptr, DONE: tl.constexpr, N: tl.constexpr, WAS: tl.constexpr, ACROSS: tl.constexpr
):
    """From transforms of DONE points each to ones that are LEGS times as long, or of all N."""
    LEGS: tl.constexpr = z[0].shape[0]
    RADIX: tl.constexpr = min(LEGS, N // DONE)
    z = fft_exchange(z[0], DONE, N, WAS, ACROSS), fft_exchange(z[1], DONE, N, WAS, ACROSS)
    _, at = fft_places(LEGS, z[0].numel // N, N, ACROSS)
    power = tl.arange(0, LEGS)[:, None] * RADIX // LEGS
    turned = fft_times(z, fft_load(twiddle_ptr, power * DONE + at % DONE, power > 0))
    z = tl.where(power > 0, turned[0], z[0]), tl.where(power > 0, turned[1], z[1])
    return fft_butterflies(z, RADIX)


@triton.jit
def fft_on_chip(z, twiddle_ptr, N: tl.constexpr, WAS_ACROSS: tl.constexpr, ACROSS: tl.constexpr):
    BITS: tl.constexpr = fft_log2(z[0].shape[0])
    z = fft_butterflies(z, 1 << BITS)
    for bits in tl.static_range(BITS, fft_log2(N), max(BITS, 1)):
        z = fft_next_pass(
            z, twiddle_ptr, 1 << bits, N, WAS_ACROSS if bits == BITS else ACROSS, ACROSS
        )
    return z


@triton.jit
def fft_mirrored(part, N: tl.constexpr, ACROSS: tl.constexpr):
    """Point N - k of each row in the place of point k."""
    LEGS: tl.constexpr = part.shape[0]
    ROWS: tl.constexpr = part.numel // N
    LANES: tl.constexpr = N // LEGS
    row, at = fft_places(LEGS, ROWS, N, ACROSS)
    leg, lane = (N - at) % N // LANES, (N - at) % LANES
    source = leg * ROWS * LANES + (lane * ROWS + row if ACROSS else row * LANES + lane)
    return tl.gather(part.reshape(part.numel), source.reshape(part.numel), 0).reshape(part.shape)


@triton.jit
def fft_filter_pairs(z, low, high, turn, N: tl.constexpr, ACROSS: tl.constexpr):
    """Twice the filtered spectrum of 2N real points, whose pairs were taken for complex numbers.

    `low` and `high` are the gains at k and k + N, and `turn` is exp(-pi i k / N). To part the even
    and odd points' spectra, filter them and join them again, each point keeps a share and gives one
    to its mirror image.
    """
    both = fft_times(z, (low[0] + high[0], low[1] + high[1]))
    gap = fft_times(z, (low[0] - high[0], low[1] - high[1]))
    kept = both[0] + gap[0] * turn[1], both[1] + gap[1] * turn[1]
    given = gap[1] * turn[0], gap[0] * turn[0]
    return kept[0] + fft_mirrored(given[0], N, ACROSS), kept[1] + fft_mirrored(given[1], N, ACROSS)
