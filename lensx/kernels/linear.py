"""The fastest float32 matmul that torch has for a CPU.

On x86, torch's default goes to MKL, which runs at half of oneDNN's rate on AMD processors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
# oneDNN sums each dot product from end to end, which in a down projection loses four times the precision
# that MKL does. Summed in runs of this length, or in eight, it loses no more.
RUN = 256
PREPACKED_BYTES = 2 * 2**30


def _suits_onednn(weight: Tensor, input: Tensor | None = None) -> bool:
    plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.ndim == 2
    fits = input is None or (input.dtype == weight.dtype and input.ndim > 1 and input.numel() > 0)
    return _HAS_ONEDNN and plain and fits and weight.is_cpu and weight.dtype == torch.float32


def prepack(weight: Tensor) -> Tensor:
    """A copy of a weight that `linear` will use many times, in the layout that suits it best."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 128) if _suits_onednn(weight) else weight


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, without gradients."""
    if _suits_onednn(weight, input):
        return torch.ops.mkldnn._linear_pointwise(input.contiguous(), weight, bias, "none", [], "")
    return torch.nn.functional.linear(input, weight, bias)


class FastLinear(TorchFunctionMode):
    """While active, a model's linear layers go through oneDNN. The model itself is not touched."""

    def __init__(self) -> None:
        super().__init__()
        self._prepacked = WeakTensorKeyDictionary()
        self._room = PREPACKED_BYTES

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and not kwargs and _suits_onednn(args[1], args[0]):
            return self._linear(args[0], self._runs(args[1], args[1]), *args[2:])
        if func is torch.addmm and not kwargs and args[0].ndim == 1 and _suits_onednn(args[2], args[1]):
            return self._linear(args[1], self._runs(args[2].T, args[2]), args[0])  # GPT-2's Conv1D
        return func(*args, **kwargs or {})

    def _runs(self, weight: Tensor, parameter: Tensor) -> list[Tensor]:
        if parameter in self._prepacked:
            return self._prepacked[parameter]
        outputs, inputs = weight.shape
        runs = list(weight.split(max(RUN, -(-inputs // 8)), 1)) if inputs > outputs else [weight]
        if isinstance(parameter, torch.nn.Parameter) and weight.nbytes <= self._room:
            self._room -= weight.nbytes
            runs = self._prepacked[parameter] = [prepack(run) for run in runs]
        return runs

    def _linear(self, input: Tensor, runs: list[Tensor], bias: Tensor | None = None) -> Tensor:
        parts = input.split(runs[0].shape[1], -1)
        total = linear(parts[0], runs[0], bias)
        for part, run in zip(parts[1:], runs[1:]):
            total = torch.ops.mkldnn._linear_pointwise.binary(part.contiguous(), total, run, None, "add")
        return total
