# mypy: allow-untyped-defs, disable-error-code="assignment, misc"
"""Many matrix products in one launch.

One program stays on each multiprocessor and takes tile after tile. It works out on the device which
group a tile belongs to, so the host need not know the groups' sizes.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from tritonize.runtime.launcher import launch
from tritonize.runtime.plans import Config, covering

GROUPED_LISTED = tl.constexpr(
    0
)  # a table has each group's addresses, in elements, sizes and strides
GROUPED_BY_ROWS = tl.constexpr(1)  # end offsets cut the rows of a; each group has its own b
GROUPED_BY_DEPTH = tl.constexpr(2)  # they cut the columns of a and the rows of b

# For the default stream only. On another, torch.compile may be warming up a CUDA graph, in a pool
# of memory where nothing but results may stay.
GROUPED_TABLES: dict[tuple, torch.Tensor] = {}
GROUPED_CAPTURED: list[torch.Tensor] = []


@triton.jit
def grouped_span(offs_ptr, group, groups, length):
    """Where a group starts, and its length. One more group holds whatever is left at the end."""
    start = tl.load(offs_ptr + group - 1, mask=(group > 0) & (group <= groups), other=0)
    end = tl.load(offs_ptr + group, mask=group < groups, other=length)
    start = tl.minimum(tl.maximum(start, 0), length)
    return start.to(tl.int64), (tl.minimum(tl.maximum(end, start), length) - start).to(tl.int32)


@triton.jit
def grouped_problem(table_ptr, group, groups, m, n, k, a_strides, b_strides, FORM: tl.constexpr):
    """A group's offsets into a, b and the result; its m, n and k; and the strides of a and b."""
    group = group.to(tl.int64)
    if FORM == GROUPED_LISTED:
        entry = ()
        for field in tl.static_range(10):
            entry += (tl.load(table_ptr + group * 10 + field, mask=group < groups, other=0),)
        offsets, a_strides, b_strides = (
            (entry[0], entry[1], entry[2]),
            (entry[6], entry[7]),
            (entry[8], entry[9]),
        )
        sizes = entry[3].to(tl.int32), entry[4].to(tl.int32), entry[5].to(tl.int32)
    elif FORM == GROUPED_BY_ROWS:
        start, count = grouped_span(table_ptr, group, groups, m)
        offsets = start * a_strides[0], group * b_strides[2], start * n
        sizes = tl.where(group <= groups, count, 0), n, tl.where(group < groups, k, 0)
    else:
        start, count = grouped_span(table_ptr, group, groups, k)
        offsets = start * a_strides[1], start * b_strides[0], group * (m // groups) * n
        sizes = tl.where(group < groups, m // groups, 0), n, count
    return offsets, sizes, a_strides, b_strides


@triton.jit
def grouped_block(
    ptr, offset, corner, row, col, sizes, strides, LAYOUT: tl.constexpr, FORM: tl.constexpr
):
    """A pointer to a block's corner, and the offsets of `row` and `col` from there.

    Then the rows and columns from the corner on, and the strides. All is written so that the
    compiler sees what `grouped_layout` found.
    """
    UNIT: tl.constexpr = LAYOUT // 16
    ALIGN: tl.constexpr = LAYOUT % 16
    down = tl.cast(1 if UNIT == 0 else strides[0] // ALIGN * ALIGN, tl.int64)
    right = tl.cast(1 if UNIT == 1 else strides[1] // ALIGN * ALIGN, tl.int64)
    offset = offset // ALIGN * ALIGN
    if FORM == GROUPED_LISTED:
        first = tl.multiple_of((2 * offset).to(ptr.dtype), 2 * ALIGN)
    else:
        first = ptr + offset
    first += corner[0] * down + corner[1] * right
    rows = sizes[0] // ALIGN * ALIGN if UNIT == 0 else sizes[0]
    cols = sizes[1] // ALIGN * ALIGN if UNIT == 1 else sizes[1]
    return first, row * down + col * right, (rows - corner[0], cols - corner[1]), (down, right)


@triton.jit(do_not_specialize=["processors", "groups", "m", "n", "k"])
def grouped_tiles(
    a_ptr,
    b_ptr,
    out_ptr,
    table_ptr,
    processors,
    groups,
    m,
    n,
    k,
    a_strides,
    b_strides,
    FORM: tl.constexpr,
    A_LAYOUT: tl.constexpr,
    B_LAYOUT: tl.constexpr,
    OUT_LAYOUT: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Each program takes every so-manyth tile of ROWS by COLS results, through all the groups."""
    shared = groups, m, n, k, a_strides, b_strides
    each = grouped_problem(table_ptr, tl.arange(0, GROUPS), *shared, FORM)[1]
    counts = tl.cdiv(each[0], ROWS) * tl.cdiv(each[1], COLS)
    ends = tl.cumsum(counts, 0)
    row, col = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    across, down = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]

    for tile in range(tl.program_id(0), tl.sum(counts), tl.num_programs(0)):
        # One sum counts the groups before this tile, in its upper half, and their tiles.
        before = tl.sum(tl.where(ends <= tile, counts.to(tl.int64) + (1 << 32), 0))
        offsets, sizes, a_steps, b_steps = grouped_problem(table_ptr, before >> 32, *shared, FORM)
        height, width, depth = sizes
        # Tiles that run at the same time lie in a band of 8 rows of tiles, and share L2.
        index, band = tile - before.to(tl.int32), 8 * tl.cdiv(width, COLS)
        tall = tl.minimum(tl.cdiv(height, ROWS) - index // band * 8, 8)
        top, side = (index // band * 8 + index % band % tall) * ROWS, index % band // tall * COLS
        a, in_a, a_sizes, a_steps = grouped_block(
            a_ptr, offsets[0], (top, 0), row, across, (height, depth), a_steps, A_LAYOUT, FORM
        )
        b, in_b, b_sizes, b_steps = grouped_block(
            b_ptr, offsets[1], (0, side), down, col, (depth, width), b_steps, B_LAYOUT, FORM
        )

        # Only the corners move. Moving every thread's pointers is 4% slower on an H100.
        total = tl.zeros([ROWS, COLS], tl.float32)
        for done in range(0, depth, DEPTH):
            a_inside = (row < a_sizes[0]) & (across < a_sizes[1] - done)
            b_inside = (col < b_sizes[1]) & (down < b_sizes[0] - done)
            left = tl.load(a + done * a_steps[1] + in_a, mask=a_inside, other=0)
            right = tl.load(b + done * b_steps[0] + in_b, mask=b_inside, other=0)
            total = tl.dot(left, right, total)

        shape = height, width
        out, in_out, out_sizes, _ = grouped_block(
            out_ptr, offsets[2], (top, side), row, col, shape, (width, 1), OUT_LAYOUT, FORM
        )
        inside = (row < out_sizes[0]) & (col < out_sizes[1])
        tl.store(out + in_out, total.to(out_ptr.dtype.element_ty), mask=inside)


def plan_grouped(
    width: int, processors: int, groups: int, m: int, n: int, k: int, **tuned: int
) -> tuple[int, Config]:
    """`m` is the rows of all the results together."""
    if torch.version.hip:
        config = {"ROWS": 128, "COLS": 128, "DEPTH": 64, "num_warps": 4, "num_stages": 2}
    elif m * n >= processors * 128 * 128:
        config = {"ROWS": 128, "COLS": 256, "DEPTH": 64, "num_warps": 8, "num_stages": 3}
    else:
        config = {"ROWS": 64, "COLS": 128 if m * n >= processors * 64 * 64 else 64, "DEPTH": 64}
        config |= {"num_warps": 4, "num_stages": 4}
    config |= tuned
    together = 1 if config["ROWS"] * config["COLS"] > 128 * 128 else 2
    # A sum over more than one warp passes through shared memory. Only then does ptxas see that all
    # threads make the same steps, which saves a large tile 3% on an H100.
    config["GROUPS"] = max(covering(groups + 1, 2**20), 64 if together == 1 else 32)
    tiles = (triton.cdiv(m, config["ROWS"]) + groups) * triton.cdiv(n, config["COLS"])
    return min(tiles, together * processors), config


def plan_grouped_unaligned(width: int, *extents: int, **tuned: int) -> tuple[int, Config]:
    """Loads of one element each need many registers, and cannot run ahead."""
    config = {"ROWS": 128, "COLS": 128, "DEPTH": 32, "num_warps": 8, "num_stages": 2}
    return plan_grouped(width, *extents, **(config | tuned))


def grouped_plan(layouts: Sequence[int]) -> Callable[..., tuple[int, Config]]:
    return plan_grouped if (layouts[0] | layouts[1]) % 2 == 0 else plan_grouped_unaligned


@functools.cache
def grouped_processors(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 2


def grouped_layout(matrices: Sequence[tuple[int, ...]]) -> int:
    """16 times the axis on which all have stride 1, or 2; plus 8 if all rows are aligned, or 1.

    Each matrix is its offset, its two sizes and its two strides.
    """
    for axis in (1, 0):
        if all(x[3 + axis] == 1 for x in matrices):
            aligned = not any((x[0] | x[1 + axis] | x[4 - axis]) % 8 for x in matrices)
            return 16 * axis + (8 if aligned else 1)
    return 16 * 2 + 1


def grouped_upload(table: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """The table on the device, with no wait for it. A loop's tensors keep their addresses."""
    if device.type != "cuda":
        return torch.tensor(table, device=device)
    captured = torch.cuda.is_current_stream_capturing()
    keep = not captured and torch.cuda.current_stream(device).cuda_stream == 0
    uploaded = GROUPED_TABLES.get((device, table)) if keep else None
    if uploaded is None:
        pinned = torch.tensor(table, device="cpu", pin_memory=True)
        uploaded = pinned.to(device, non_blocking=True)
        if captured:  # The graph copies from here each time that it runs.
            GROUPED_CAPTURED.append(pinned)
        elif keep:
            if len(GROUPED_TABLES) >= 256:
                GROUPED_TABLES.clear()
            GROUPED_TABLES[device, table] = uploaded
    return uploaded


def grouped_lists(a: Sequence[torch.Tensor], b: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """`[x @ y for x, y in zip(a, b)]`."""
    outs = [x.new_empty(x.shape[0], y.shape[1]) for x, y in zip(a, b, strict=True)]
    work = [group for group in zip(a, b, outs, strict=True) if group[2].numel()]
    if not work:
        return outs
    kinds = [
        [(x.data_ptr() // 2, *x.shape, *x.stride()) for x in kind]
        for kind in zip(*work, strict=True)
    ]
    table = tuple(
        number
        for x, y, out in zip(*kinds, strict=True)
        for number in (x[0], y[0], out[0], out[1], out[2], x[2], *x[3:], *y[3:])
    )
    device = outs[0].device
    m, n = sum(out[1] for out in kinds[2]), max(out[2] for out in kinds[2])
    extents = (grouped_processors(device), len(work), m, n, max(x[2] for x in kinds[0]))
    layouts = [grouped_layout([x for x in kind if x[1] and x[2]]) for kind in kinds]
    ints = ((0, 0), (0, 0), GROUPED_LISTED.value, *layouts)
    tensors = (*work[0], grouped_upload(table, device))
    launch(grouped_tiles, grouped_plan(layouts), tensors, extents, ints, (), outs[0].dtype)
    return outs


def grouped_ragged(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """With a 3D `b`, rows of `a` times their group's matrix. With a 2D one, a product a group."""
    (m, k), n, groups, by_rows = a.shape, b.shape[-1], offs.shape[0], b.ndim == 3
    out = a.new_empty((m, n) if by_rows else (groups, m, n))
    if not out.numel():
        return out
    # A size that the offsets cut may end anywhere, which the 1 stands for.
    a_layout = grouped_layout([(0, *((1, k) if by_rows else (m, 1)), *a.stride())])
    apart = b.stride(0) if by_rows else 0
    b_layout = grouped_layout([(apart, k if by_rows else 1, n, *b.stride()[-2:])])
    form = GROUPED_BY_ROWS if by_rows else GROUPED_BY_DEPTH
    extents = (grouped_processors(a.device), groups, out.numel() // n, n, k)
    layouts = (a_layout, b_layout, grouped_layout([(0, m, n, n, 1)]))
    ints = (a.stride(), (*b.stride()[-2:], apart), form.value, *layouts)
    tensors = (a, b, out, offs.contiguous())
    launch(grouped_tiles, grouped_plan(layouts), tensors, extents, ints, (), (a.dtype, offs.dtype))
    return out
