"""Which token attends to which, when many sequences share one row."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lensx.kernels.transfer import upload

KEY_BLOCK = 32  # prompts are short, so larger blocks are mostly masked


@dataclass
class Visibility:
    """Sequences are numbered in sorted order, so those that hold a token are a range: `first` to `stop`.

    A token sees the tokens of its `first` sequence, up to its own position. The last `queries` tokens are
    the ones being computed; any before them have their keys in a cache.
    """

    first: np.ndarray  # [tokens]
    stop: np.ndarray  # [tokens]
    position: np.ndarray  # [tokens]
    queries: int
    _uploaded: dict[torch.device, tuple[Tensor, ...]] = field(default_factory=dict, repr=False)

    @property
    def cached(self) -> int:
        return len(self.first) - self.queries

    @property
    def query_block(self) -> int:
        """While generating, no two queries share their keys, so larger blocks would be mostly masked."""
        return 16 if self.cached else 64

    def extended(self, sequence: np.ndarray, position: np.ndarray) -> "Visibility":
        """With one more token for each of `sequence` (ascending), as the only queries."""
        parts = zip((self.first, self.stop, self.position), (sequence, sequence + 1, position))
        first, stop, position = (np.concatenate(pair, dtype=np.int32) for pair in parts)
        return Visibility(first, stop, position, len(sequence))

    def _blocks(self) -> np.ndarray:
        """[query blocks, key blocks]: whether any of the queries may see any of the keys."""
        sequence = self.first[self.cached :]
        queries = np.arange(0, self.queries, self.query_block)
        keys = np.arange(0, len(self.first), KEY_BLOCK)
        return (
            (np.minimum.reduceat(self.first, keys) <= np.maximum.reduceat(sequence, queries)[:, None])
            & (np.maximum.reduceat(self.stop, keys) > np.minimum.reduceat(sequence, queries)[:, None])
            & (keys < (self.cached + queries + self.query_block)[:, None])
        )

    def on(self, device: torch.device) -> tuple[Tensor, ...]:
        """For the kernel: the queries' fields, the keys' fields, and each query block's key blocks."""
        if device not in self._uploaded:
            blocks = self._blocks()
            queries = (self.first[self.cached :], self.position[self.cached :])
            lists = (np.append(0, blocks.sum(1).cumsum()), blocks.nonzero()[1])
            arrays = (*queries, self.first, self.stop, self.position, *lists)
            self._uploaded[device] = tuple(upload(array.astype(np.int32), device) for array in arrays)
        return self._uploaded[device]

    @functools.cached_property
    def _seen(self) -> list[tuple[slice, np.ndarray, np.ndarray]]:
        seen = []
        step = 4 if self.cached else self.query_block
        for start in range(0, self.queries, step):
            mine = slice(self.cached + start, self.cached + start + step)
            sequence, position = self.first[mine, None], self.position[mine, None]
            near = (self.first[: mine.stop] <= sequence.max()) & (self.stop[: mine.stop] > sequence.min())
            keys = np.flatnonzero(near)
            sees = (self.first[keys] <= sequence) & (sequence < self.stop[keys])
            seen.append((slice(start, start + step), keys, sees & (self.position[keys] <= position)))
        return seen

    def masks(self, window: int | None) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """For the twin: a few queries at a time, the keys that they need, and who sees which."""
        for queries, keys, sees in self._seen:
            if window is not None:
                sees = sees & (self.position[keys] > self.position[self.cached :][queries, None] - window)
            yield queries, keys, sees
