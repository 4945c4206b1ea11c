"""Triton kernels for the steps between matmuls. Only a tower's own sizes are compiled into them."""
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def _program_from_last():
    """The matmul before a kernel left its last rows in the cache, and the next starts at the first."""
    return (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)


@triton.jit
def layer_norm(x, offset, weight, bias, out, eps, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)
    cells, inside = _program_from_last() * WIDTH + columns, columns < WIDTH
    values = tl.load(x + cells, inside, 0.0).to(tl.float32) + tl.load(offset + columns, inside, 0.0)
    centred = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    scaled = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    tl.store(out + cells, scaled * tl.load(weight + columns, inside) + tl.load(bias + columns, inside), inside)


@triton.jit
def rms_norm(x, offset, weight, out, eps, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)
    cells, inside = _program_from_last() * WIDTH + columns, columns < WIDTH
    values = tl.load(x + cells, inside, 0.0).to(tl.float32) + tl.load(offset + columns, inside, 0.0)
    scaled = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + cells, scaled * tl.load(weight + columns, inside), inside)


@triton.jit
def gate(x, out, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row, columns = _program_from_last(), tl.arange(0, COLUMNS)
    gates, inside = x + row * (2 * WIDTH) + columns, columns < WIDTH
    opening = tl.load(gates, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, opening * tl.sigmoid(opening) * tl.load(gates + WIDTH, inside), inside)


@triton.jit(do_not_specialize=["taps"])
def add_blend(x, table, picks, shares, taps, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    values = tl.load(x + row * WIDTH + columns, inside).to(tl.float32)
    for tap in range(taps):
        pick, share = tl.load(picks + row * taps + tap), tl.load(shares + row * taps + tap)
        values += share * tl.load(table + pick * WIDTH + columns, inside)
    tl.store(x + row * WIDTH + columns, values, inside)


@triton.jit(do_not_specialize=["tokens"])
def rotate(qkv, turns, tokens, WIDTH: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr):
    """Turns q and k in place, in groups of eight values: 16 bytes, which never straddle two heads."""
    PER_TOKEN: tl.constexpr = 2 * WIDTH // 8
    index = _program_from_last() * GROUPS + tl.arange(0, GROUPS)[:, None]
    token, group = index // PER_TOKEN, (index % PER_TOKEN).to(tl.int32)
    lanes, inside = tl.arange(0, 8)[None, :], token < tokens
    cells = qkv + token * (3 * WIDTH) + group * 8 + lanes
    factors = tl.load(turns + token * SIZE + group % (SIZE // 8) * 8 + lanes, inside)
    cos, sin = tl.split(factors.reshape(GROUPS, 4, 2))
    real, imaginary = tl.split(tl.load(cells, inside).to(tl.float32).reshape(GROUPS, 4, 2))
    turned = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
    tl.store(cells, turned.reshape(GROUPS, 8), inside)
