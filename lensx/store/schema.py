"""Every array of a store: its dimensions, type, meaning and layout."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

FORMAT = 1

PROMPTS = "prompts.parquet"
PLAN = "lensx/plan.json"
MANIFEST = "lensx/manifest.json"
GROUP = "zarr.json"

SMALLEST_UNIT = 256  # rows; also the rows of one chunk of activations
LARGEST_CHUNK = 16384  # rows


def commit_file(unit: int) -> str:
    return f"lensx/units/{unit}.json"


def shard_file(name: str, unit: int) -> str:
    return f"{name}/c/{unit}" + "/0" * (len(ARRAYS[name].dims) - 1)


def tokens_file(unit: int) -> str:
    return f"lensx/tokens/{unit}.parquet"


@dataclass(frozen=True)
class Array:
    dims: tuple[str, ...]
    dtype: str
    meaning: str
    needs: str | None = None  # how to get it, if not every store has it

    @property
    def in_units(self) -> bool:
        return self.dims[0] in ("row", "unit")

    @property
    def is_activation(self) -> bool:
        return self.dims[-1] in ("hidden", "neuron")

    def bytes_per_row(self, sizes: Mapping[str, int]) -> int:
        per_row = math.prod(sizes[dim] for dim in self.dims[1:]) * np.dtype(self.dtype).itemsize
        return per_row if self.dims[0] == "row" else 0

    def shard(self, sizes: Mapping[str, int], unit_rows: int) -> tuple[int, ...]:
        """What one file holds: a unit's share of the array."""
        return tuple({"row": unit_rows, "unit": 1}.get(dim, sizes[dim]) for dim in self.dims)

    def chunk(self, sizes: Mapping[str, int], unit_rows: int) -> tuple[int, ...]:
        """What is read at once: one of the k best tokens, or one layer's activations, apart from the rest."""
        limits = {"row": LARGEST_CHUNK, "k": 1}
        if self.is_activation:
            limits = {"row": SMALLEST_UNIT, "layer": 1, "block": 1}
        shard = zip(self.dims, self.shard(sizes, unit_rows))
        return tuple(
            next(n for n in range(min(size, limits.get(dim, size)), 0, -1) if size % n == 0) for dim, size in shard
        )


_OPTIONS = "prompts that have an `options` column"

ARRAYS = {
    "prompt": Array(("row",), "int64", "index of the record"),
    "position": Array(("row",), "int32", "index of the token whose state is read"),
    "top_id": Array(("row", "layer", "k"), "int32", "the layer's best tokens"),
    "top_logprob": Array(("row", "layer", "k"), "float32", "their log-probabilities, in nats"),
    "rank": Array(("row", "layer"), "int32", "rank of the token that the model finally predicts"),
    "logprob": Array(("row", "layer"), "float32", "its log-probability"),
    "entropy": Array(("row", "layer"), "float32", "entropy of the layer's distribution, in nats"),
    "target_id": Array(("row",), "int32", "the true next token; -1 where there is none"),
    "target_rank": Array(("row", "layer"), "int32", "its rank; -1 where there is none"),
    "target_logprob": Array(("row", "layer"), "float32", "its log-probability; NaN where there is none"),
    "option_id": Array(("row", "option"), "int32", "each option's first token; -1 past the last", _OPTIONS),
    "option_rank": Array(("row", "layer", "option"), "int32", "its rank", _OPTIONS),
    "option_logprob": Array(("row", "layer", "option"), "float32", "its log-probability", _OPTIONS),
    "ended": Array(("row",), "bool", "whether generation had ended before this row", "--positions generated"),
    "residual": Array(("row", "layer", "hidden"), "float32", "the layer's state", "--save residual"),
    "mlp": Array(("row", "block", "neuron"), "float32", "input of the down projection", "--save mlp"),
    "top_similarity": Array(
        ("row", "layer", "k"),
        "float32",
        "cosine with the token a layer before",
        "--generate N --save mlp, to a new --out",
    ),
    "probability_moments": Array(
        ("unit", "moment", "layer", "vocab"), "float32", "sums of y, y*y and y*n", "--save mean-probability"
    ),
    "patched_id": Array(("row", "layer"), "int32", "the prediction when patched at that layer", "`lensx patch`"),
    "source_option_id": Array(("row", "source_option"), "int32", "as option_id, of the source", "`lensx patch`"),
    "layer": Array(("layer",), "int32", "layer i is the input of block i; the last is the final output"),
    "token_text": Array(("vocab",), "str", "each token's text"),
    "token_count": Array(("vocab",), "int64", "how often it occurs in the prompts; 0 for special tokens"),
}
