"""Each target's logit: the bar above which the screen counts tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lensx.kernels.device.tiles import TILE, capped, multiply

ROWS = tl.constexpr(64)


@triton.jit(do_not_specialize=["rows"])
def bars_kernel(states, weight, bias, targets, bars, rows, tiles, WIDTH: tl.constexpr, SOFTCAP: tl.constexpr):
    lane = tl.arange(0, ROWS)
    row = tl.minimum(tl.program_id(0) * ROWS + lane, rows - 1).to(tl.int64)
    cell = row * tl.num_programs(1) + tl.program_id(1)
    token = tl.maximum(tl.load(targets + cell), 0)
    slot = (token % tiles * TILE + token // tiles).to(tl.int64)
    start = tl.zeros([ROWS, ROWS], tl.float32) + tl.load(bias + slot)[None, :]
    logits = multiply(states + row * WIDTH, weight + slot * WIDTH, start, WIDTH, 64)
    diagonal = tl.sum(tl.where(lane[:, None] == lane[None, :], logits, 0.0), 1)
    tl.store(bars + cell, capped(diagonal, SOFTCAP))


def target_logits(states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, softcap: float | None) -> Tensor:
    rows, width = states.shape
    bars = torch.empty_like(targets, dtype=torch.float32)
    grid = (triton.cdiv(rows, ROWS.value), targets.shape[1])
    bars_kernel[grid](states, weight, bias, targets, bars, rows, len(bias) // TILE.value, width, softcap)
    return bars
