"""The fastest float32 matmul that torch has for a CPU.

On x86, torch's default goes to MKL, which runs at half of oneDNN's rate on AMD processors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def _suits_onednn(weight: Tensor) -> bool:
    plain = type(weight) in (Tensor, torch.nn.Parameter)
    return _HAS_ONEDNN and plain and weight.is_cpu and weight.dtype == torch.float32 and weight.ndim == 2


def prepack(weight: Tensor) -> Tensor:
    """A weight that `linear` will use many times, in the layout that suits it best."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 128) if _suits_onednn(weight) else weight


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, without gradients."""
    if _suits_onednn(weight) and input.dtype == weight.dtype and input.ndim > 1 and input.numel():
        return torch.ops.mkldnn._linear_pointwise(input.contiguous(), weight, bias, "none", [], "")
    return torch.nn.functional.linear(input, weight, bias)


class FastLinear(TorchFunctionMode):
    """While active, a model's linear layers go through `linear`. The model itself is not touched."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is torch.nn.functional.linear:
            return linear(*args, **kwargs or {})
        if func is torch.addmm and not kwargs and args[0].ndim == 1:  # GPT-2's Conv1D
            return linear(args[1], args[2].T, args[0])
        return func(*args, **kwargs or {})
