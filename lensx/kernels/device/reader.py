"""The fused readout: translate, standardise, screen, merge."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from lensx.kernels.device.bars import target_logits
from lensx.kernels.device.merge import merge
from lensx.kernels.device.screen import Tiling, screen
from lensx.kernels.device.standardise import standardise
from lensx.kernels.device.tiles import HEADER, LOW, TILE
from lensx.kernels.device.translate import translate
from lensx.kernels.head import Head, Reading, Standardise, Translators

SCRATCH_BYTES = 768 * 2**20
MOST_KEYS = 8


class TritonReader:
    def __init__(self, head: Head, tiling: Tiling | None = None) -> None:
        self.head, self.softcap = head, head.softcap
        self.vocab, width = head.weight.shape
        self.tiles = math.ceil(self.vocab / TILE.value)
        padding = self.tiles * TILE.value - self.vocab
        self.weight = _deal(pad(head.weight, (0, -width % 64, 0, padding)))
        self.bias = _deal(pad(head.bias, (0, padding), value=LOW.value))
        card = torch.cuda.get_device_properties(self.bias.device) if self.bias.is_cuda else None
        self.programs = card.multi_processor_count if card else 2  # 2 in Triton's interpreter
        self.tiling = tiling or Tiling.of(card.major if card else 9, self.weight.dtype)

    def keys(self, k: int) -> int:
        """The fewest keys per tile that leave under one row in 20 to recompute a tile.

        Recomputing costs a row about a third of its share of the screen; one more key, about 1%.
        """
        for keys in range(1, MOST_KEYS):
            if math.comb(k - 1, keys) / self.tiles ** (keys - 1) < 0.05:
                return keys
        return MOST_KEYS

    def chunk_rows(self, k: int) -> int:
        records = 4 * self.tiles * (HEADER.value + self.keys(k))
        return SCRATCH_BYTES // (records + 8 * self.weight.shape[1] + 16 * k)

    def normalise(self, states: Tensor, translators: Translators | None) -> Tensor:
        width, dtype = self.weight.shape[1], self.weight.dtype
        if translators is not None:
            states = translate(states, translators)
        if isinstance(self.head.norm, Standardise):
            return standardise(states, self.head.norm, self.head.gain, width, dtype)
        states = self.head.normalise(states).flatten(0, 1)
        return pad(states, (0, width - states.shape[1])).to(dtype)

    def read(self, states: Tensor, targets: Tensor, k: int) -> Reading:
        operands = (states, self.weight, self.bias)
        bars = target_logits(*operands, targets, self.softcap)
        records, above = screen(*operands, bars, self.vocab, self.softcap, self.keys(k), self.tiling, self.programs)
        return merge(*operands, targets, bars, above, records, self.vocab, self.softcap, k)


def _deal(by_token: Tensor) -> Tensor:
    return by_token.unflatten(0, (TILE.value, -1)).transpose(0, 1).flatten(0, 1).contiguous()
