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
    query: Tensor, key: Tensor, value: Tensor, sees: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Spelled out, as the last bits of torch's fused attention change with the number of threads."""
    heads, queries, size = query.shape
    logits = (query.reshape(len(key), -1, size).float() @ key.float().mT).mul_(scale).view(heads, queries, -1)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logits += torch.where(sees, 0.0, -torch.inf)
    if sinks is not None:  # one more logit in the softmax, with no value
        logits = torch.cat([logits, sinks[:, None, None].expand(-1, queries, 1)], 2)
    weights = logits.softmax(2)[..., : key.shape[1]].to(value.dtype)
    return (weights.reshape(len(key), -1, key.shape[1]) @ value).view(heads, queries, -1)
