"""`lensx analyze flip-rate` on made-up stores of 33 layers, beside the time to read the arrays that it reads.

python benchmarks/analysis.py 1000 1000000 10000000
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import xarray as xr
from commands import measured

import lensx
from lensx.store import writer
from lensx.store.folder import Folder
from lensx.store.plan import Plan
from lensx.store.tables import TOKEN_COLUMNS

LAYERS, VOCAB, UNIT = 33, 128256, 65536


def make_store(path: Path, rows: int, per_prompt: int) -> None:
    firsts = range(0, rows, UNIT)
    sizes = {"row": rows, "record": -(-rows // per_prompt), "layer": LAYERS, "k": 1, "vocab": VOCAB}
    arrays = ["prompt", "top_id", "layer", "token_text", "token_count"]
    lens = {"name": "logit", "source": None, "hash": None}
    plan = Plan(
        {"model": "made-up"}, lens, sizes, arrays, UNIT, [[*divmod(f, per_prompt)] for f in firsts], rows, [], {}
    )
    folder, rng = Folder(path), np.random.default_rng(0)
    writer.adopt_plan(folder, plan)
    writer.write_prompts(folder, pa.schema({"text": pa.string()}), list)
    # Zipf's law, and each layer keeps the guess before it half of the time.
    best = (VOCAB ** rng.random((UNIT, LAYERS, 1))).astype(np.int32)
    for layer in range(1, LAYERS):
        best[:, layer] = np.where(rng.random((UNIT, 1)) < 0.5, best[:, layer - 1], best[:, layer])
    tokens = pa.Table.from_pylist([{"token_ids": best[:, 0, 0]}], TOKEN_COLUMNS)
    for unit, first in enumerate(firsts):
        prompt = np.arange(first, first + plan.rows_in(unit)) // per_prompt
        writer.write_unit(folder, plan, unit, {"prompt": prompt, "top_id": best[: len(prompt)]}, tokens)
    writer.finish(folder, plan, writer.closing_files(plan, ["t"] * VOCAB))


def seconds(work) -> float:
    times = []
    for _ in range(2):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def read(path: Path) -> None:
    """With plain xarray on all cores, keeping nothing."""
    store = xr.open_zarr(path, chunks={"row": UNIT})
    store[["prompt", "top_id"]].max().compute()


def main(sizes: list[int]) -> None:
    print(f"lensx --help: {seconds(lambda: measured('--help')):.2f} s")
    print("rows  rows/prompt  read s  Python s  command s  command MB")
    for rows in sizes:
        for per_prompt in (1, 66):
            with tempfile.TemporaryDirectory(dir=".") as scratch:
                make_store(path := Path(scratch), rows, per_prompt)
                figures = [seconds(lambda: read(path)), seconds(lambda: lensx.flip_rate(lensx.open(path)).compute())]
                figures += measured("analyze", "flip-rate", path)
            print(f"{rows:,}", per_prompt, *(f"{figure:.2f}" for figure in figures), sep="  ", flush=True)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]])
