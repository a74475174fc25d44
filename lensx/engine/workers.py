"""Shares a store's units among processes. They meet only through the store: no collective, no barrier."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from lensx.errors import LensxError


@dataclass(frozen=True)
class Worker:
    index: int = 0
    count: int = 1
    device: torch.device | None = None

    @classmethod
    def this_process(cls, device: str | torch.device | None = None) -> "Worker":
        if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        from accelerate import PartialState

        # Unless told that it is on CPUs, accelerate calls every process rank 0 of 1.
        state = PartialState(cpu=str(device) == "cpu" or not torch.cuda.is_available())
        return cls(state.process_index, state.num_processes, state.device)

    def share(self, units: range) -> range:
        return units[self.index :: self.count]


@contextlib.contextmanager
def launched(count: int, cpu: bool, *arguments: str) -> Iterator[subprocess.Popen]:
    """Runs `python -m ARGUMENTS` once per device through accelerate, and stops it on the way out."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", f"--num_processes={count}"]
    command += [
        "--num_machines=1",
        "--mixed_precision=no",
        "--dynamo_backend=no",
        f"--main_process_port={port}",
    ]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if cpu else {}
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen([*command, "-m", *arguments], stderr=errors, env=os.environ | hidden)
        try:
            yield process
        finally:
            process.terminate()
            process.wait()
        errors.seek(0)
        lines = errors.read().splitlines()
    if causes := [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")]:
        raise LensxError(causes[0])
    if process.returncode > 0:
        print(*lines[-60:], sep="\n", file=sys.stderr)
        raise LensxError("A worker failed; its last output is above. The same command resumes.")
