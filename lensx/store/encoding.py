"""Turns arrays into Zarr's files in memory, so that each is hashed and then written once, whole.

Zarr writes the metadata. Shards are put together here from its codecs: its own writer holds the interpreter
for so long that the GPU runs out of queued work.
"""

import math
import warnings
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

import google_crc32c
import numcodecs
import numpy as np

from lensx.store.plan import Plan
from lensx.store.schema import ARRAYS, Array

BFLOAT16_BITS = np.dtype(np.uint16)  # how a unit holds bf16 activations, which NumPy has no type for
_ABSENT = 2**64 - 1  # in a shard's index: a chunk past the array's end


def _blosc(array: Array) -> dict[str, Any]:
    # 16-bit values in float32 have bits that are always zero, which a bit shuffle makes free.
    cname, shuffle = ("lz4", "bitshuffle") if array.is_activation else ("zstd", "shuffle")
    return {"cname": cname, "clevel": 1, "shuffle": shuffle}


def checksum(content: bytes) -> bytes:
    """Without it, a flipped bit reads as data."""
    return google_crc32c.value(content).to_bytes(4, "little")


def encode_chunk(name: str, values: np.ndarray, shape: tuple[int, ...]) -> list[bytes]:
    array = ARRAYS[name]
    chunk = (np.empty if values.shape == shape else np.zeros)(shape, array.dtype)
    filled = chunk[tuple(map(slice, values.shape))]
    if values.dtype == BFLOAT16_BITS:
        np.left_shift(values, 16, out=filled.view(np.uint32), dtype=np.uint32)
    else:
        filled[...] = values
    options = _blosc(array)
    content = numcodecs.Blosc(**options | {"shuffle": getattr(numcodecs.Blosc, options["shuffle"].upper())}).encode(
        chunk
    )
    return [content, checksum(content)]


def encode_shard(plan: Plan, name: str, values: np.ndarray, pool: Executor) -> list[bytes]:
    """The file's bytes, in pieces. Every chunk is written, so that a missing one always means damage."""
    shard, chunk = (layout(plan.sizes, plan.unit_rows) for layout in (ARRAYS[name].shard, ARRAYS[name].chunk))
    places = list(np.ndindex(*(math.ceil(size / step) for size, step in zip(values.shape, chunk))))

    def encode(place: tuple[int, ...]) -> list[bytes]:
        return encode_chunk(name, values[tuple(slice(i * n, (i + 1) * n) for i, n in zip(place, chunk))], chunk)

    index = np.full((*(size // step for size, step in zip(shard, chunk)), 2), _ABSENT, "<u8")
    pieces: list[bytes] = []
    offset = 0
    for place, encoded in zip(places, (pool.map if values.nbytes > 2**22 else map)(encode, places)):
        index[place] = offset, sum(map(len, encoded))
        pieces, offset = pieces + encoded, offset + int(index[place][1])
    return [*pieces, index.tobytes(), checksum(index.tobytes())]


def encode_group(plan: Plan, attributes: dict[str, Any], small: Mapping[str, np.ndarray]) -> dict[str, bytes]:
    """All metadata, and the `small` arrays that belong to no unit."""
    import zarr  # here, as reading does without it
    from zarr.codecs import BloscCodec, Crc32cCodec
    from zarr.storage import MemoryStore

    files: dict[str, Any] = {}
    group = zarr.create_group(MemoryStore(files), attributes=attributes)
    for name in plan.arrays:
        array = ARRAYS[name]
        created = group.create_array(
            name,
            shape=tuple(plan.sizes[dim] for dim in array.dims),
            dtype=array.dtype,
            dimension_names=array.dims,
            chunks=array.chunk(plan.sizes, plan.unit_rows),
            shards=array.shard(plan.sizes, plan.unit_rows) if array.in_units else None,
            compressors=(BloscCodec(**_blosc(array)), Crc32cCodec()),
            config={"write_empty_chunks": True},
            attributes={"long_name": array.meaning},
        )
        if name in small:
            created[...] = small[name]
    with warnings.catch_warnings():
        # Zarr warns that this is not yet in its specification; xarray warns its users if it is absent.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(group.store)
    return {file: content.to_bytes() for file, content in files.items()}
