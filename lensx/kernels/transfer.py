"""Copies to and from a device that never make the host wait for it."""

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(tensor: Tensor) -> Tensor:
    """From a CUDA device, the copy is valid only once the stream has reached it."""
    return tensor.contiguous().to("cpu", non_blocking=True) if tensor.is_cuda else tensor.cpu()
