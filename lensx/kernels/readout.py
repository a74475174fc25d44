"""Hidden states in, every layer's top-k and target ranks out, in bounded scratch memory."""

import functools
import importlib.util
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from lensx.kernels.head import Head, Reading, Translators
from lensx.kernels.twin import TorchReader


class Reader(Protocol):
    def chunk_rows(self, k: int) -> int:
        """How many distributions to read in one call."""

    def normalise(self, states: Tensor, translators: Translators | None) -> Tensor:
        """[layers, rows, hidden] through the translators and the final norm, to [layers * rows, width]."""

    def read(self, states: Tensor, targets: Tensor, k: int) -> Reading:
        """Reads normalised states, and ranks `targets` ([rows, targets]; at least one a row)."""


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """Ampere is the oldest architecture that Triton supports."""
    return (
        device.type == "cuda"
        and importlib.util.find_spec("triton") is not None
        and torch.cuda.get_device_capability(device)[0] >= 8
    )


def operand_dtype(device: torch.device, states: torch.dtype) -> torch.dtype:
    """Of the matmul with the head. fp16 has three more bits than bf16, and normalised states need no range."""
    return torch.float16 if runs_triton(device) and states != torch.float32 else torch.float32


def reader_for(head: Head) -> Reader:
    if not runs_triton(head.weight.device):
        return TorchReader(head)
    from lensx.kernels.device.reader import TritonReader

    return TritonReader(head)


def read_layers(
    reader: Reader,
    states: Tensor,  # [layers, rows, hidden]; the last layer is the model's own prediction
    translators: Translators | None,  # for all layers but the last
    targets: Tensor,  # [rows, targets], int32; -1 for none
    k: int,
) -> Reading:
    """A reading of shape [rows, layers]. Its target 0 is the final prediction, and `targets` follow."""
    layers, rows, _ = states.shape
    targets = torch.nn.functional.pad(targets, (1, 0), value=-1)
    out = Reading.empty((rows, layers), k, targets.shape[1], states.device)
    for some_layers, some_rows in _chunks(layers, rows, reader.chunk_rows(k)):
        final = some_layers.stop == layers
        chunk = states[some_layers, some_rows]
        normalised = reader.normalise(chunk, translators.of(some_layers) if translators and not final else None)
        reading = reader.read(normalised, targets[some_rows].repeat(len(chunk), 1), k)
        if final:
            targets[some_rows, 0] = reading.top_id[:, 0]
            reading.rank[:, 0] = 1
            reading.logprob[:, 0] = reading.top_logprob[:, 0]
        for whole, part in zip(out, reading):
            whole[some_rows, some_layers] = part.unflatten(0, chunk.shape[:2]).transpose(0, 1)
    return out


def _chunks(layers: int, rows: int, size: int) -> Iterator[tuple[slice, slice]]:
    """The last layer comes first, as its winner is the other layers' target."""
    for some_rows in _even_slices(rows, size):
        yield slice(layers - 1, layers), some_rows
        for some_layers in _even_slices(layers - 1, size // (some_rows.stop - some_rows.start)):
            yield some_layers, some_rows


def _even_slices(total: int, most: int) -> list[slice]:
    parts = -(-total // most)
    return [slice(total * part // parts, total * (part + 1) // parts) for part in range(parts)]
