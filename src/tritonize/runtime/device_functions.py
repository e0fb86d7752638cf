# mypy: allow-untyped-defs
"""Triton functions that generated kernels call."""

import triton
import triton.language as tl


@triton.jit
def nan_maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def nan_minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def is_nan(x):
    return ~(x <= float("inf"))


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def log_add_exp(a, b):
    high, low = nan_maximum(a, b), nan_minimum(a, b)
    # Equal infinities have no difference.
    small = tl.exp(tl.where(high == low, 0.0, low - high))
    # Adding 1 rounds away the end of `small`. The last term puts it back, as log1p would.
    total = 1 + small
    return high + (tl.log(total) + (small - (total - 1)) / total)


@triton.jit
def settled(product):
    """Rounded now. A GPU would fuse it with what is added next, and skip that rounding."""
    return product + 0.0


@triton.jit
def settled_product(a, b):
    """`a * b`, rounded now. A GPU would fuse it with what is added next, and skip that rounding."""
    return tl.fma(a, b, 0.0)  # `a * b + 0.0` loses its sum wherever the sign is known.


@triton.jit
def sign_bit(x):
    bits = x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)
    return bits < 0


@triton.jit
def integer_power(base, exponent):
    """By squaring. A negative exponent gives 0 unless the base is 1 or -1, as in PyTorch."""
    base, exponent = tl.broadcast(base, exponent)
    result = tl.where((exponent < 0) & (tl.abs(base) != 1), 0, 1).to(tl.int64)
    for bit in range(63):
        result *= tl.where((exponent >> bit) & 1 != 0, base, 1)
        base *= base
    return result


@triton.jit
def block_start(first, block, BLOCK: tl.constexpr, PEEL: tl.constexpr):
    return ((first + 63) // 64 * 64 if PEEL else first) + tl.cast(block, tl.int64) * BLOCK


@triton.jit
def row_block(first, cols, block, BLOCK: tl.constexpr, PEEL: tl.constexpr, ENDS: tl.constexpr):
    """The positions and mask of one block of the row that starts at position `first`.

    Wide loads need aligned addresses. With PEEL, the blocks cover only the aligned middle of the
    row, and one call with ENDS covers the few elements before and after it.
    """
    end = first + cols
    if ENDS:
        lane = tl.arange(0, 128)
        middle = tl.minimum((first + 63) // 64 * 64, end)
        at = tl.where(lane < 64, first + lane, tl.maximum(end // 64 * 64, middle) + lane - 64)
        inside = at < tl.where(lane < 64, middle, end)
    else:
        lane = tl.arange(0, BLOCK)
        start = block_start(first, block, BLOCK, PEEL)
        left = tl.minimum(end - start, BLOCK).to(tl.int32)
        at = start + lane
        inside = lane < (left // 64 * 64 if PEEL else left)
    return at, inside


@triton.jit
def add_exponentials(peak, total, x):
    """Take block `x` into a running maximum, and a running sum of `exp(x - maximum)`."""
    new_peak = nan_maximum(peak, tl.reduce(x, 0, nan_maximum))
    shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    # exp2 is quicker, since it drops the results below 1e-38, which this sum would lose anyway.
    terms = tl.exp2((x - shift) * 1.4426950408889634)
    return new_peak, total * tl.exp(peak - shift) + tl.sum(terms, 0)


@triton.jit
def block_length(first, cols, block, BLOCK: tl.constexpr, PEEL: tl.constexpr, ENDS: tl.constexpr):
    """How many lanes of `row_block`'s mask are set."""
    end = (first + cols) // 64 * 64 if PEEL else first + cols
    left = tl.maximum(end - block_start(first, 0 if ENDS else block, BLOCK, PEEL), 0)
    return cols - left if ENDS else tl.minimum(left, BLOCK)


@triton.jit
def add_moments(seen, total, squares, x, inside, length):
    """Take a block into a running count, sum, and sum of squared deviations from the mean."""
    length = length.to(x.dtype)
    own_total = tl.sum(tl.where(inside, x, 0.0), 0)
    own_mean = own_total / tl.maximum(length, 1.0)
    centred = tl.where(inside, x - own_mean, 0.0)
    gap = own_mean - total / tl.maximum(seen, 1.0)
    between = gap * (gap * (seen * length / tl.maximum(seen + length, 1.0)))
    return seen + length, total + own_total, squares + tl.sum(centred * centred, 0) + between


@triton.jit
def add_lane_exponentials(peak, total, x):
    """Take `x` into each lane's own maximum, and its own sum of `exp(x - maximum)`."""
    new_peak = nan_maximum(peak, x)
    shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    return new_peak, total * tl.exp(peak - shift) + tl.exp(x - shift)


@triton.jit
def merge_exponentials(peak, total):
    """From the lanes of each column to the whole column."""
    top = tl.reduce(peak, 0, nan_maximum, keep_dims=True)
    return top, tl.sum(total * tl.exp(peak - top), 0, keep_dims=True)


@triton.jit
def add_lane_moments(seen, total, squares, x, inside):
    """Take `x` into each lane's own sum, and its own sum of squared deviations from the mean.

    `seen` counts the blocks. Only the last may have lanes that are not `inside`.
    """
    gap = tl.where(inside, x - total * (1 / tl.maximum(seen, 1.0)), 0.0)
    squares += gap * (gap * (seen / (seen + 1)))
    return seen + 1, total + tl.where(inside, x, 0.0), squares


@triton.jit
def merge_moments(seen, total, squares, length):
    """From the lanes of each column to the whole column. The last block had `length` lanes."""
    is_ahead = tl.arange(0, total.shape[0])[:, None] < length
    seen = tl.where(is_ahead, seen, seen - 1) + tl.zeros_like(total)
    count, whole = tl.sum(seen, 0, keep_dims=True), tl.sum(total, 0, keep_dims=True)
    gap = total / tl.maximum(seen, 1.0) - whole / tl.maximum(count, 1.0)
    return count, whole, tl.sum(squares + gap * (gap * seen), 0, keep_dims=True)


@triton.jit
def keep_best(best, place, x, at, LARGEST: tl.constexpr):
    """The better of two values, with its position. NaN beats any number, and a tie goes first."""
    x_is_nan = is_nan(x)
    beats = (x > best if LARGEST else x < best) | (x_is_nan & ~is_nan(best))
    wins = beats | (((x == best) | x_is_nan) & (at < place))
    return tl.where(wins, x, best), tl.where(wins, at, place)


@triton.jit
def places_of(best, x, at):
    """`at` wherever x is the best, and a position beyond all others elsewhere."""
    return tl.where((x == best) | is_nan(x), at, 2**63 - 1)


@triton.jit
def narrow(index, count):
    """An index below `count`, in 32 bits if that fits. Dividing 64 takes several times as long."""
    return index.to((tl.zeros([], tl.int32) + count).dtype)


@triton.jit
def in_line(tile, like, AXIS: tl.constexpr):
    """A tile of the shape of `like` in one dimension, with its neighbours along AXIS together."""
    tile = tl.broadcast_to(tile, like.shape)
    return tl.reshape(tile if AXIS == 1 else tl.trans(tile), [like.numel])


@triton.jit
def pointers_in_line(pointers, AXIS: tl.constexpr):
    # AMD's compiler cannot reshape pointers, but it can their addresses.
    return in_line(pointers.to(tl.int64), pointers, AXIS).to(pointers.dtype)


@triton.jit
def load_along(AXIS: tl.constexpr, pointers, mask, other=None):
    """`tl.load` of a tile, with the threads of a warp side by side along AXIS.

    Where Triton cannot prove that an axis is contiguous, its own choice depends on its version.
    """
    line, inside = pointers_in_line(pointers, AXIS), in_line(mask, pointers, AXIS)
    values = tl.load(line, mask=inside, other=other)
    values = tl.reshape(values, [pointers.shape[1 - AXIS], pointers.shape[AXIS]])
    return values if AXIS == 1 else tl.trans(values)


@triton.jit
def store_along(AXIS: tl.constexpr, pointers, values, mask):
    """`tl.store` of a tile, with the threads of a warp side by side along AXIS."""
    line, inside = pointers_in_line(pointers, AXIS), in_line(mask, pointers, AXIS)
    tl.store(line, in_line(values, pointers, AXIS), mask=inside)


@triton.jit
def philox(seed, counter):
    """Philox4x32-10. `tl.randint4x` gives the same bits, from twice as many multiplications."""
    key0, key1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    a, b = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    c, d = tl.zeros_like(a), tl.zeros_like(a)
    for _ in tl.static_range(10):
        p, q = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, c = (q >> 32).to(tl.uint32) ^ b ^ key0, (p >> 32).to(tl.uint32) ^ d ^ key1
        b, d = q.to(tl.uint32), p.to(tl.uint32)
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return a, b, c, d


@triton.jit
def random_bits(seed, at):
    """32 bits for each position. Each Philox counter serves four neighbours."""
    a, b, c, d = philox(seed, at >> 2)
    return tl.where(at & 2 == 0, tl.where(at & 1 == 0, a, b), tl.where(at & 1 == 0, c, d))


@triton.jit
def random_block(seed, start, BLOCK: tl.constexpr):
    """`random_bits` of BLOCK positions from a multiple of 4, for a quarter of the work."""
    a, b, c, d = philox(seed, start // 4 + tl.arange(0, BLOCK // 4))
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), [BLOCK])


@triton.jit
def leg_order(start, length, BLOCK: tl.constexpr):
    """A block's positions and mask: first every fourth, then those after them, and so on."""
    lane = tl.arange(0, BLOCK)
    lane = lane % (BLOCK // 4) * 4 + lane // (BLOCK // 4)
    return start + lane, lane < length.to(tl.int32)


@triton.jit
def random_legs(seed, start, BLOCK: tl.constexpr):
    """`random_bits` of the positions from `leg_order`. No value has to change threads."""
    a, b, c, d = philox(seed, start // 4 + tl.arange(0, BLOCK // 4))
    leg = tl.arange(0, 4)[:, None]
    bits = tl.where(leg < 2, tl.where(leg == 0, a, b), tl.where(leg == 2, c, d))
    return tl.reshape(bits, [BLOCK])
