"""Attention over a prefix tree, and its PyTorch twin."""

import torch
from torch import Tensor

from lensx.kernels.readout import runs_triton
from lensx.kernels.transfer import upload
from lensx.kernels.visibility import Visibility


def tree_attention(
    query: Tensor,  # [heads, queries, size]
    key: Tensor,  # [key heads, tokens, size]
    value: Tensor,  # [key heads, tokens, value size]
    visibility: Visibility,
    scale: float,
    window: int | None = None,  # in positions, the token's own included
    softcap: float | None = None,
    sinks: Tensor | None = None,  # [heads]
) -> Tensor:  # [queries, heads, value size]
    if runs_triton(query.device):
        from lensx.kernels.device.attention import attend

        with torch.cuda.device(query.device):
            return attend(query, key, value, visibility, scale, window, softcap, sinks)

    out = query.new_empty(query.shape[1], len(query), value.shape[2])
    key, value = key.transpose(0, 1), value.transpose(0, 1)
    for queries, keys, sees in visibility.masks(window):
        if keys[-1] - keys[0] == len(keys) - 1:
            k, v = (x[keys[0] : keys[-1] + 1] for x in (key, value))
        else:
            k, v = (x.index_select(0, upload(keys, x.device)) for x in (key, value))
        operands = (query[:, queries], k.transpose(0, 1), v.transpose(0, 1))
        out[queries] = _attend(*operands, upload(sees, query.device), scale, softcap, sinks).transpose(0, 1)
    return out


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sees: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    if softcap is None and sinks is None:
        return torch.nn.functional.scaled_dot_product_attention(
            query[None], key[None], value[None], sees, scale=scale, enable_gqa=True
        )[0]
    key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
    logits = (query @ key.mT).float() * scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits.masked_fill(~sees, -torch.inf)
    normaliser = logits.logsumexp(2, keepdim=True)
    if sinks is not None:
        normaliser = normaliser.logaddexp(sinks[:, None, None].float())
    return (logits - normaliser).exp().to(value.dtype) @ value
