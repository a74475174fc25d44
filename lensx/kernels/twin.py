"""The readout in plain PyTorch, in blocks of bounded size. It serves every device without Triton."""

import math

import torch
from torch import Tensor

from lensx.kernels.head import Head, Reading, Translators
from lensx.kernels.linear import linear, prepack

# Blocks and their scratch stay small enough for malloc to reuse: fresh pages for each take a third longer.
BLOCK_LOGITS = 5_000_000
PARTS = 3  # in which a block is reduced


def block_rows(head: Head) -> int:
    """On a GPU, a block must be larger to keep the tensor cores busy: 256 MiB of logits."""
    return max(BLOCK_LOGITS * (8 if head.weight.is_cuda else 1) // len(head.bias) // 16, 2) * 16


def translate(states: Tensor, translators: Translators | None) -> Tensor:
    """[layers, rows, hidden] to the same in float32."""
    if translators is None:
        return states.float()
    return torch.stack([h.float() + linear(h, w) + b for h, w, b in zip(states, *translators)])


class TorchReader:
    def __init__(self, head: Head) -> None:
        self.head = head
        self.weight = prepack(head.weight.float())
        self.block_rows = block_rows(head)

    def chunk_rows(self, k: int) -> int:
        return 32 * self.block_rows

    def normalise(self, states: Tensor, translators: Translators | None) -> Tensor:
        return self.head.normalise(translate(states, translators)).flatten(0, 1)

    def read(self, states: Tensor, targets: Tensor, k: int) -> Reading:
        blocks = zip(states.split(self.block_rows), targets.split(self.block_rows))
        readings = [reading for block, wanted in blocks for reading in self._read_block(block, wanted, k)]
        return Reading(*map(torch.cat, zip(*readings)))

    def _read_block(self, states: Tensor, targets: Tensor, k: int) -> list[Reading]:
        logits = self.head.cap(linear(states, self.weight, self.head.bias))
        parts = zip(logits.tensor_split(PARTS), targets.tensor_split(PARTS))
        return [_reduce(part, wanted, k) for part, wanted in parts if len(wanted)]


def _reduce(logits: Tensor, targets: Tensor, k: int) -> Reading:
    top, top_id = _top_k(logits, k)
    bars = logits.gather(1, targets.clamp(min=0).long())
    scratch = torch.empty_like(logits)  # comparing into floats and exp2 are each 4 times the faster way
    above = torch.stack([torch.gt(logits, bar[:, None], out=scratch).sum(1) for bar in bars.T], 1)

    peak = top[:, :1]
    exponents = logits.sub_(peak).mul_(math.log2(math.e))
    total = torch.exp2(exponents, out=scratch).sum(1, keepdim=True)
    moment = scratch.mul_(exponents).sum(1, keepdim=True) * math.log(2)
    none = targets < 0
    return Reading(
        top_id=top_id.int(),
        top_logprob=top - peak - total.log(),
        entropy=(total.log() - moment / total)[:, 0],
        rank=(above.int() + 1).masked_fill(none, -1),
        logprob=(bars - peak - total.log()).masked_fill(none, math.nan),
    )


def _top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    top, top_id = logits.topk(min(k + 1, logits.shape[1]))
    # topk orders equal values as it likes, so rows that have any are settled by id.
    for row in (top[:, 1:] == top[:, :-1]).any(1).nonzero()[:, 0].tolist():
        contenders = (logits[row] >= top[row, k - 1]).nonzero()[:, 0]
        order = logits[row, contenders].argsort(descending=True, stable=True)
        top_id[row, :k] = contenders[order[:k]]
    return top[:, :k], top_id[:, :k]
