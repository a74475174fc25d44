"""Whole distributions, for what needs every token's probability: a bounded block of rows at a time."""

import numpy as np
import torch
from torch import Tensor

from lensx.kernels.head import Head, Translators
from lensx.kernels.linear import linear
from lensx.kernels.transfer import upload
from lensx.kernels.twin import block_rows, translate


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` in float32, with the operands in the dtype of `right`."""
    if right.dtype == torch.float32:
        return linear(left.float(), right)
    return torch.mm(left.to(right.dtype), right.T, out_dtype=torch.float32)


def logits_of(head: Head, normalised: Tensor, prepacked: Tensor | None = None) -> Tensor:
    """[rows, width] to [rows, vocab], in float32. Callers keep to `block_rows` rows."""
    return head.cap(matmul(normalised, head.weight if prepacked is None else prepacked).add_(head.bias))


def normalise_layer(head: Head, states: Tensor, translators: Translators | None, layer: int) -> Tensor:
    """One layer of [layers, rows, hidden] states, through its translator and the final norm."""
    own = translators.of(slice(layer, layer + 1)) if translators and layer < len(states) - 1 else None
    return head.normalise(translate(states[layer : layer + 1], own)[0])


def probability_moments(
    head: Head,
    states: Tensor,  # [layers, rows, hidden]
    translators: Translators | None,
    prompt: np.ndarray,  # [rows], counting up from 0 with no gap
    counted: Tensor,  # [rows], bool
) -> Tensor:
    """[3, layers, vocab]. With y a prompt's summed probabilities and n its counted rows: the sums over prompts
    of y, y * y and y * n, from which a mean and its interval follow."""
    moments = head.bias.new_zeros(3, len(states), len(head.bias))
    owner = upload(prompt, states.device)
    sizes = moments.new_zeros(prompt[-1] + 1).index_add_(0, owner, counted.float())
    for layer in range(len(states)):
        normalised = normalise_layer(head, states, translators, layer)
        carried = torch.zeros_like(head.bias)  # of a prompt that goes on into the next block
        for start in range(0, len(prompt), block_rows(head)):
            block = slice(start, start + block_rows(head))
            first, last = prompt[block][[0, -1]].tolist()
            members = (torch.arange(first, last + 1, device=owner.device)[:, None] == owner[block]) & counted[block]
            sums = members.float() @ logits_of(head, normalised[block]).softmax(1)
            sums[0] += carried
            goes_on = block.stop < len(prompt) and prompt[block.stop] == last
            carried, whole = (sums[-1], sums[:-1]) if goes_on else (torch.zeros_like(carried), sums)
            n = sizes[first : first + len(whole)]
            moments[:, layer] += torch.stack([whole.sum(0), whole.square().sum(0), n @ whole])
    return moments
