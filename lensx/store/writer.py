"""Builds a store so that any number of workers can be stopped at any moment and lose only work in hand.

The plan is written first. A unit's commit record is written after its files, and the group's metadata after
everything, so nothing that a reader or a resuming worker trusts is ever half there.
"""

import contextlib
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lensx.errors import LensxError
from lensx.paths import PARTIAL
from lensx.store import schema
from lensx.store.encoding import encode_chunk, encode_group, encode_shard
from lensx.store.folder import Folder, Stamp, stamp_of
from lensx.store.ledger import PROMPTS_RECORD, commit_records, committed_units, write_record
from lensx.store.plan import Plan


def existing_plan(folder: Folder, request: Mapping[str, Any]) -> Plan | None:
    """The plan to resume, or None if the folder is free. Anything else in it is refused, and left alone."""
    occupied = bool(folder.names() - {"lensx"} or folder.sizes("lensx"))
    if not folder.has(schema.PLAN):  # asked second, as the plan is the first file that a racing worker writes
        if occupied:
            raise LensxError(f"{folder} holds files that are not a lensx store. Choose another --out.")
        return None
    plan = Plan.read(folder)
    changes = [
        f"other {name}" if name in ("prompts", "weights", "tokenizer") else f"{name} {value}, not {request.get(name)}"
        for name, value in plan.request.items()
        if request.get(name) != value
    ]
    if changes:
        raise LensxError(f"{folder} holds a run with {'; '.join(changes)}. Choose another --out.")
    return plan


def adopt_plan(folder: Folder, plan: Plan) -> Plan:
    """Writes the plan, unless another worker's is there: then that one counts."""
    with folder.lock("plan"):
        if existing := existing_plan(folder, plan.request):
            return existing
        folder.write(schema.PLAN, plan.to_bytes())
    return plan


def write_prompts(folder: Folder, columns: pa.Schema, tables: Callable[[], Iterable[pa.Table]]) -> None:
    def write(stream: IO[bytes]) -> None:
        with pq.ParquetWriter(
            stream, columns, compression="zstd", write_page_checksum=True, write_statistics=False
        ) as parquet:
            for table in tables():
                parquet.write_table(table)

    with folder.lock("prompts"):
        if not (folder.has(PROMPTS_RECORD) and folder.has(schema.PROMPTS)):
            folder.write_with(schema.PROMPTS, write)
            write_record(folder, PROMPTS_RECORD, {schema.PROMPTS: folder.stamp(schema.PROMPTS)})


def write_unit(folder: Folder, plan: Plan, unit: int, arrays: Mapping[str, np.ndarray], tokens: pa.Table) -> None:
    with folder.lock(str(unit % 1024)), ThreadPoolExecutor(8) as encoders, ThreadPoolExecutor(12) as writers:
        if folder.has(schema.commit_file(unit)):
            return

        def write_shard(name: str) -> Stamp:
            return folder.write(schema.shard_file(name, unit), *encode_shard(plan, name, arrays[name], encoders))

        written = {schema.shard_file(name, unit): writers.submit(write_shard, name) for name in arrays}
        table = io.BytesIO()
        pq.write_table(tokens, table, compression="zstd")
        stamps = {schema.tokens_file(unit): folder.write(schema.tokens_file(unit), table.getvalue())}
        write_record(folder, schema.commit_file(unit), stamps | {file: done.result() for file, done in written.items()})


def provenance(plan: Plan) -> dict[str, Any]:
    """The dataset's attributes."""
    lens = {"lens": plan.lens["name"], "lens_source": plan.lens["source"], "lens_hash": plan.lens["hash"]}
    counts = {"records": plan.sizes["record"], "rows": plan.rows, "unit_rows": plan.unit_rows}
    return {"lensx_format": plan.format, **plan.request, **lens, **counts, "versions": plan.versions}


def closing_files(plan: Plan, token_text: Sequence[str]) -> dict[str, bytes]:
    """For `finish`. They can be made while the units are."""
    small = {"layer": np.arange(plan.sizes["layer"]), "token_text": np.array(token_text, dtype=object)}
    return encode_group(plan, provenance(plan), small)


def finish(folder: Folder, plan: Plan, closing: Mapping[str, bytes]) -> bool:
    """Makes the store whole if every unit is committed, and says whether it is."""
    if len(committed_units(folder)) < len(plan.units):
        return False
    with folder.lock("finish"):
        if folder.has(schema.GROUP):
            return True
        stamps = commit_records(folder, [PROMPTS_RECORD, *map(schema.commit_file, plan.units)])
        counts = count_tokens(folder, plan, plan.units, stamps)
        files = {**closing, "token_count/c/0": b"".join(encode_chunk("token_count", counts, counts.shape))}
        group = files.pop(schema.GROUP)
        with ThreadPoolExecutor(16) as pool:
            stamps |= dict(zip(files, pool.map(folder.write, files, files.values())))
        write_record(folder, schema.MANIFEST, stamps | {schema.GROUP: stamp_of(group)})
        folder.write(schema.GROUP, group)
        _sweep(folder)
    return True


def count_tokens(folder: Folder, plan: Plan, units: Iterable[int], stamps: Mapping[str, Stamp]) -> np.ndarray:
    vocab = plan.sizes["vocab"]
    counts = np.zeros(vocab, np.int64)
    for file in map(schema.tokens_file, units):
        table = pq.ParquetFile(pa.BufferReader(folder.read(file, stamps[file]))).read(["token_ids"])
        counts += np.bincount(table["token_ids"].combine_chunks().flatten().to_numpy(), minlength=vocab)[:vocab]
    counts[plan.special_tokens] = 0
    return counts


def _sweep(folder: Folder) -> None:
    """Removes what killed workers were in the middle of writing."""
    for leftover in Path(folder.root).rglob(f"{PARTIAL}*") if folder.local else ():
        with contextlib.suppress(FileNotFoundError):
            leftover.unlink()
