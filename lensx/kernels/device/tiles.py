"""How the vocabulary is tiled, and the record that the screen leaves for each row and tile.

Tokens are dealt to tiles like cards: token `column * tiles + tile`. Neighbouring ids tend to win together,
and dealing spreads them out, so that a tile rarely holds more winners than its record has room for.

A record is `HEADER` floats (base, sum of exponentials, first moment) and then the tile's best keys. With
`base = ceil(best logit) + 128`, a logit's depth `base - logit` lies in [128, 256), where floats share one
exponent. So depths are fixed-point numbers on a grid of 2^-16 nats that is the same in every tile, and equal
logits stay equal. A key is a depth's 23 bits and then the column's 8: the smallest is the best token.
"""

import triton
import triton.language as tl

TILE = tl.constexpr(256)
HEADER = tl.constexpr(3)
SURFACE = tl.constexpr(128.0)
DEEPEST = tl.constexpr(256.0 - 2.0**-16)  # stands for every depth from here on
LOW = tl.constexpr(-1e30)  # the bias of padding
LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)


@triton.jit
def depth_of(key):
    return ((key >> 8) | 0x43000000).to(tl.float32, bitcast=True)  # 0x43000000 is 128.0


@triton.jit
def on_grid(logit, base):
    """A logit rounded as its key would round it."""
    return base - (base - logit)


@triton.jit
def capped(logits, SOFTCAP: tl.constexpr):
    if SOFTCAP is not None:
        logits = SOFTCAP - 2.0 * SOFTCAP / (tl.exp2(logits * (2.0 * LOG2E / SOFTCAP)) + 1.0)  # c tanh(x / c)
    return logits


@triton.jit
def multiply(left, right, start, WIDTH: tl.constexpr, STEP: tl.constexpr):
    """`start + left @ right.T`, given a pointer to each row of both.

    Every logit is summed in this one order on the tensor cores, so a token's logit has the same bits in all
    three kernels, and equal tokens tie.
    """
    step = tl.arange(0, STEP)
    for offset in range(0, WIDTH, STEP):
        a = tl.load(left[:, None] + offset + step[None, :])
        b = tl.load(right[None, :] + offset + step[:, None])
        start = tl.dot(a, b, start, input_precision="ieee")
    return start
