"""The Triton functions that generated kernels call, and the kernel that adds up their sums."""

import triton
import triton.language as tl


@triton.jit
def pointer(address, dtype: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(dtype))


# `start` may need 64 bits. Reduce it once, so that each element needs only a cheap uint32 division.
@triton.jit
def column_of(start, lane, count):
    return ((start % count).to(tl.uint32) + lane.to(tl.uint32)) % count.to(tl.uint32)


@triton.jit
def row_of(start, lane, inner, count):
    further = ((start % inner).to(tl.uint32) + lane.to(tl.uint32)) // inner.to(tl.uint32)
    return ((start // inner % count).to(tl.uint32) + further) % count.to(tl.uint32)


@triton.jit
def sign(x):
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, x)).to(x.dtype)


@triton.jit
def remainder(x, y):
    """With the sign of `y`, as in Python."""
    rest = x % y
    return tl.where(rest * y < 0, rest + y, rest)


# bfloat16 is held as its bits, because Triton's interpreter rounds it unlike a GPU.
@triton.jit
def from_bfloat16(bits):
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def to_bfloat16(x):
    bits = x.to(tl.int32, bitcast=True)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    return (tl.where(x == x, rounded, 0x7FC00000) >> 16).to(tl.int16)


@triton.jit(do_not_specialize=["table", "partials", "sums", "tiles"])
def add_tiles(
    table: tl.int64, partials: tl.int64, sums: tl.int64, tiles: tl.int64, dtype: tl.constexpr
):
    """Each weight's sum from its tiles' sums, in a fixed order, so that a run repeats exactly."""
    weight, row, weights = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    first_tiles = pointer(table, tl.int64) + weights
    start = tl.load(first_tiles + weight)
    stop = tl.load(first_tiles + weight + 1, weight + 1 < weights, tiles.to(tl.int64))
    total = tl.zeros([2048], tl.float64)
    while start < stop:
        index = start + tl.arange(0, 2048)
        total += tl.load(pointer(partials, dtype) + row * tiles + index, index < stop, 0.0)
        start += 2048
    tl.store(pointer(sums, dtype) + row * weights + weight, tl.sum(total).to(dtype))
