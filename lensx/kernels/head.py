"""What the readout takes and gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Standardise:
    """A LayerNorm (`centre`) or an RMSNorm, less its gain and shift, which the head holds."""

    centre: bool
    eps: float

    def __call__(self, states: Tensor) -> Tensor:
        if self.centre:
            return torch.nn.functional.layer_norm(states, states.shape[-1:], eps=self.eps)
        return states * states.square().mean(-1, keepdim=True).add(self.eps).rsqrt()


@dataclass(frozen=True)
class Head:
    """Everything between a hidden state and its logits: `softcap(norm(state) * gain @ weight.T + bias)`."""

    norm: Callable[[Tensor], Tensor]  # float32 in and out; only a `Standardise` is fused
    gain: Tensor  # [width], float32
    weight: Tensor  # [vocab, width], in the dtype of the matmul's operands
    bias: Tensor  # [vocab], float32
    softcap: float | None = None

    @classmethod
    def fold(
        cls,
        norm: Callable[[Tensor], Tensor],
        weight: Tensor,  # [vocab, width]
        bias: Tensor | None = None,  # [vocab]
        *,
        gain: Tensor | None = None,  # [width]
        shift: Tensor | None = None,  # [width]
        scale: float = 1.0,
        softcap: float | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> "Head":
        """The head that computes `softcap(scale * ((norm(state) * gain + shift) @ weight.T + bias))`.

        A 16-bit weight keeps its values. It then adds no rounding of its own, and bf16 values in fp16
        operands draw less power, which an H100 turns into 5% more speed.
        """
        exact = weight.detach().float()
        bias = exact.new_zeros(len(exact)) if bias is None else bias.detach().float()
        if softcap is None and weight.dtype.itemsize > 2:
            # Softmax ignores what all logits share, and without it they lose fewer bits. A softcap does not.
            weight = exact = exact - exact.mean(0)
        if shift is not None:
            bias = bias + exact @ shift.float()
        if softcap is None:
            bias = bias - bias.mean()
        gain = exact.new_ones(exact.shape[1]) if gain is None else gain.float()
        return cls(norm, gain * scale, weight.detach().to(dtype), bias * scale, softcap)

    def normalise(self, states: Tensor) -> Tensor:
        return self.norm(states.float()) * self.gain

    def cap(self, logits: Tensor) -> Tensor:
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)


class Translators(NamedTuple):
    """One affine map per layer, applied as `state + state @ weight.T + bias`."""

    weight: Tensor  # [layers, hidden, hidden], in the dtype of the states
    bias: Tensor  # [layers, hidden], float32

    def of(self, layers: slice) -> "Translators":
        return Translators(self.weight[layers], self.bias[layers])


class Reading(NamedTuple):
    """What is kept of each distribution. One whose state is not finite has NaN for its entropy."""

    top_id: Tensor  # [..., k], int32; best first, and the lower id wins a tie
    top_logprob: Tensor  # [..., k]
    entropy: Tensor  # [...]
    rank: Tensor  # [..., targets], int32; -1 for a target of -1
    logprob: Tensor  # [..., targets]; NaN for a target of -1

    @classmethod
    def empty(cls, shape: tuple[int, ...], k: int, targets: int, device: torch.device) -> "Reading":
        def new(dtype: torch.dtype, *last: int) -> Tensor:
            return torch.empty(*shape, *last, dtype=dtype, device=device)

        integer, real = torch.int32, torch.float32
        return cls(new(integer, k), new(real, k), new(real), new(integer, targets), new(real, targets))
