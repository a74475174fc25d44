"""The readout alone: normalised states to top-k, normaliser and one rank."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lensx.bench.peers import reduce_logits
from lensx.bench.shapes import config_of, skew_
from lensx.bench.timing import sustained
from lensx.kernels.head import Head, Standardise
from lensx.kernels.readout import operand_dtype, reader_for


def agreement(top_id: Tensor, top_logprob: Tensor, truth: Tensor) -> dict[str, float]:
    """With float64 log-probabilities: the share of rows with the same ten best in order, and the worst error."""
    top_id, top_logprob = top_id.to(truth.device).long(), top_logprob.to(truth.device)
    same = (top_id[..., :10] == truth.topk(10).indices).all(-1).double().mean()
    return {"same_top_10": float(same), "logprob_error": float((top_logprob - truth.gather(-1, top_id)).abs().max())}


@torch.no_grad()
def readout_rows(shape: str, device: torch.device, dtype: torch.dtype, seconds: float) -> Iterator[dict[str, Any]]:
    config, gpu = config_of(shape), device.type == "cuda"
    vocab, hidden = config.vocab_size, config.hidden_size
    rows, block = (16896, 4224) if gpu else (1024, 128)
    weight = skew_(torch.empty(vocab, hidden, device=device, dtype=dtype))
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -vocab % 64))  # which cuBLAS needs for its best rate
    raw, targets = torch.randn(rows, hidden, device=device), torch.randint(vocab, (rows,), device=device)
    norm = Standardise(False, 1e-5)
    reader = reader_for(Head.fold(norm, weight, dtype=operand_dtype(device, dtype)))
    ours, theirs, our_targets = reader.normalise(raw[None], None), norm(raw).to(dtype), targets.int()[:, None]
    truth = (norm(raw[:128].double()) @ weight.double().T).log_softmax(1)

    def row(case: str, tool: str, work: Any, checked: bool = True) -> dict[str, Any]:
        timing = sustained(work, device, seconds)
        figures = {"rate": 2 * rows * hidden * vocab / timing.seconds / 1e12, "unit": "TFLOP/s"}
        if checked:
            top_id, top_logprob, *_ = work()
            figures |= agreement(top_id[:128], top_logprob[:128], truth)
        return {"shape": shape, "case": case, "tool": tool, **figures, "peak_bytes": timing.peak_bytes}

    def step(states: Tensor, target: Tensor, k: int) -> tuple[Tensor, ...]:
        return reduce_logits(states @ padded.T, target, k)

    peer = torch.compile(step, dynamic=False) if gpu else step
    yield row("readout k=10", "bare matmul", lambda: [(part @ padded.T).shape for part in theirs.split(block)], False)

    def run_peer(k: int) -> tuple[Tensor, ...]:
        with torch._dynamo.config.patch(recompile_limit=64):
            first, *_ = (peer(*part, k) for part in zip(theirs.split(block), targets.split(block)))
        return first

    for k in (10, 50, 100):
        yield row(f"readout k={k}", "torch.compile" if gpu else "torch", functools.partial(run_peer, k))
        yield row(f"readout k={k}", "lensx", functools.partial(reader.read, ours, our_targets, k))
