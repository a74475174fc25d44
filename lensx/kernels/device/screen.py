"""The matmul with the head, whose epilogue boils each tile of logits down to one record."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lensx.kernels.device.tiles import DEEPEST, HEADER, LOG2E, LOW, SURFACE, TILE, capped, multiply


@dataclass(frozen=True)
class Tiling:
    rows: int
    step: int
    stages: int
    descriptors: bool = False
    # Row blocks that sweep the head together, and stay in L2 while they do. An H100 runs 132 = 12 x 11 programs,
    # so with 12 each tile of the head is used by one wave alone: 3% faster than 16.
    group: int = 12

    @classmethod
    def of(cls, architecture: int, dtype: torch.dtype) -> "Tiling":
        if dtype == torch.float32:
            return cls(rows=32, step=16, stages=2)
        if architecture in (9, 10):
            return cls(rows=128, step=64, stages=4, descriptors=True)  # 192 KiB of shared memory
        return cls(rows=128, step=32, stages=4)  # at most 96 KiB, which consumer cards have too


@triton.jit(do_not_specialize=["rows"])
def screen_kernel(
    states,  # [rows, WIDTH]
    weight,  # [tiles * TILE, WIDTH], dealt
    bias,  # [tiles * TILE], dealt
    bars,  # [rows, TARGETS]
    above,  # [rows, TARGETS], zeroed; out
    records,  # [rows, tiles, HEADER + KEYS]; out
    rows,
    tiles,
    vocab,
    WIDTH: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TARGETS: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    GROUP: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
):
    blocks = tl.cdiv(rows, ROWS)
    for job in range(tl.program_id(0), blocks * tiles, tl.num_programs(0)):
        first = job // (GROUP * tiles) * GROUP
        group = tl.minimum(blocks - first, GROUP)
        block = first + job % (GROUP * tiles) % group
        tile = job % (GROUP * tiles) // group
        row = block * ROWS + tl.arange(0, ROWS)
        real = row < rows
        column = tl.arange(0, TILE)

        # Added after the loop, the bias would spill registers.
        logits = tl.zeros([ROWS, TILE], tl.float32) + tl.load(bias + tile * TILE + column[None, :])
        if DESCRIPTORS:
            for offset in range(0, WIDTH, STEP):
                left, right = states.load([block * ROWS, offset]), weight.load([tile * TILE, offset])
                logits = tl.dot(left, right.T, logits)
        else:
            left = states + tl.minimum(row, rows - 1).to(tl.int64) * WIDTH
            logits = multiply(left, weight + (tile * TILE + column).to(tl.int64) * WIDTH, logits, WIDTH, STEP)
        if SOFTCAP is not None:  # a softcap would lift the padding's bias
            logits = tl.where(column[None, :] * tiles + tile < vocab, capped(logits, SOFTCAP), LOW)

        for target in tl.static_range(TARGETS):
            bar = tl.load(bars + row * TARGETS + target, mask=real, other=0.0)
            bar += 2.0**-18 + tl.abs(bar) * 2.0**-22  # a last-bit difference must not put it above itself
            signs = (bar[:, None] - logits).to(tl.uint32, bitcast=True) >> 31
            tl.atomic_add(above + row * TARGETS + target, tl.sum(signs, 1).to(tl.int32), real, sem="relaxed")

        record = records + (row * tiles + tile) * (HEADER + KEYS)
        base = tl.ceil(tl.max(logits, 1)) + SURFACE
        depth = tl.minimum(base[:, None] - logits, DEEPEST)
        exponent = tl.fma(depth, -LOG2E, SURFACE * LOG2E)
        mass = tl.exp2(exponent)
        tl.store(record, base.to(tl.int32, bitcast=True), real)
        tl.store(record + 1, tl.sum(mass, 1).to(tl.int32, bitcast=True), real)
        tl.store(record + 2, tl.sum(mass * exponent, 1).to(tl.int32, bitcast=True), real)

        keys = depth.to(tl.uint32, bitcast=True) * TILE + column[None, :].to(tl.uint32)
        best = tl.min(keys, 1)
        tl.store(record + HEADER, best.to(tl.int32), real)
        for place in tl.static_range(1, KEYS):
            # Keys already taken wrap around to the top. Hopper does this add and min in one instruction.
            best += 1 + tl.min(keys + (best ^ 0xFFFFFFFF)[:, None], 1)
            tl.store(record + HEADER + place, best.to(tl.int32), real)


def screen(
    states: Tensor,
    weight: Tensor,
    bias: Tensor,
    bars: Tensor,
    vocab: int,
    softcap: float | None,
    keys: int,
    tiling: Tiling,
    programs: int,
) -> tuple[Tensor, Tensor]:
    """The records of every row and tile, and how many tokens lie above each bar."""
    (rows, width), tiles = states.shape, len(bias) // TILE.value
    records = torch.empty(rows, tiles, HEADER.value + keys, dtype=torch.int32, device=states.device)
    above = torch.zeros_like(bars, dtype=torch.int32)
    if tiling.descriptors:
        states = TensorDescriptor.from_tensor(states, [tiling.rows, tiling.step])
        weight = TensorDescriptor.from_tensor(weight, [TILE.value, tiling.step])
    screen_kernel[(programs,)](
        *(states, weight, bias, bars, above, records, rows, tiles, vocab),
        WIDTH=width,
        SOFTCAP=softcap,
        TARGETS=bars.shape[1],
        KEYS=keys,
        ROWS=tiling.rows,
        STEP=tiling.step,
        GROUP=tiling.group,
        DESCRIPTORS=tiling.descriptors,
        num_warps=8,
        num_stages=tiling.stages,
    )
    return records, above
