"""Turns arrays into Zarr's files in memory, so that each is hashed and then written once, whole."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import MemoryStore

from lensx.store.plan import Plan
from lensx.store.schema import ARRAYS


def _layout(plan: Plan, name: str) -> dict[str, Any]:
    array = ARRAYS[name]
    if array.is_activation:  # 16-bit values in float32 have two zero bytes, which a bit shuffle makes free
        blosc = BloscCodec(cname="lz4", clevel=1, shuffle="bitshuffle")
    else:
        blosc = BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
    return {
        "dtype": array.dtype,
        "dimension_names": array.dims,
        "chunks": array.chunk(plan.sizes, plan.unit_rows),
        "shards": array.shard(plan.sizes, plan.unit_rows) if array.in_units else None,
        "compressors": (blosc, Crc32cCodec()),  # without the checksum, a flipped bit reads as data
        "config": {"write_empty_chunks": True},  # so that a missing file always means damage
        "attributes": {"long_name": array.meaning},
    }


def encode_shard(plan: Plan, name: str, values: np.ndarray) -> memoryview:
    files: dict[str, Any] = {}
    zarr.create_array(MemoryStore(files), shape=values.shape, **_layout(plan, name))[...] = values
    return memoryview(files["c" + "/0" * values.ndim].as_numpy_array())


def encode_group(plan: Plan, attributes: dict[str, Any], small: Mapping[str, np.ndarray]) -> dict[str, bytes]:
    """All metadata, and the `small` arrays that belong to no unit."""
    files: dict[str, Any] = {}
    group = zarr.create_group(MemoryStore(files), attributes=attributes)
    for name in plan.arrays:
        shape = tuple(plan.sizes[dim] for dim in ARRAYS[name].dims)
        array = group.create_array(name, shape=shape, **_layout(plan, name))
        if name in small:
            array[...] = small[name]
    with warnings.catch_warnings():
        # Zarr warns that this is not yet in its specification; xarray warns its users if it is absent.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(group.store)
    return {file: content.to_bytes() for file, content in files.items()}
