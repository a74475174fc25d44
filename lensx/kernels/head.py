"""What the readout takes and gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Standardise:
    """A LayerNorm (`centre`) or an RMSNorm, less its gain and shift, which are folded into the head."""

    centre: bool
    eps: float

    def __call__(self, states: Tensor) -> Tensor:
        if self.centre:
            return torch.nn.functional.layer_norm(states, states.shape[-1:], eps=self.eps)
        return states * states.square().mean(-1, keepdim=True).add(self.eps).rsqrt()


@dataclass(frozen=True)
class Head:
    """Everything between a hidden state and its logits: `softcap(norm(state) @ weight.T + bias)`."""

    norm: Callable[[Tensor], Tensor]  # float32 in and out; only a `Standardise` is fused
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

        With the gain on the weight's side, a standardised state cannot overflow fp16.
        """
        weight = weight.detach().to(torch.float32, copy=True).mul_(scale)
        bias = weight.new_zeros(len(weight)) if bias is None else bias.detach().float() * scale
        if softcap is None:
            # Softmax ignores what all logits share, and without it they lose fewer bits. A softcap does not.
            weight -= weight.mean(0)
            bias = bias - bias.mean()
        if shift is not None:
            bias = bias + weight @ shift.float()
        if gain is not None:
            weight *= gain.float()
        return cls(norm, weight.to(dtype), bias, softcap)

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
