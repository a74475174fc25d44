"""Trains a detector from stores, or adapts one to a new domain."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from lensx.console import log
from lensx.detector.detector import OWNER, Detector, is_taken, load_detector, refuse_other
from lensx.detector.examples import read_examples
from lensx.detector.factoscope import FEATURES, SUPPORT
from lensx.detector.fitting import METHODS, Fitted, adapted, fit
from lensx.detector.labels import KINDS, RIGHT
from lensx.detector.memory import recall_sides, remember
from lensx.detector.probe import probe_arrays
from lensx.detector.splitting import (
    ALL_WRONG,
    FEWEST,
    MIXES,
    NATURAL,
    SHARES,
    TEST,
    TRAIN,
    VALIDATION,
    capped,
    draw_mixes,
    require_enough,
    side_of,
    split,
)
from lensx.detector.states import InnerStates
from lensx.devices import choose_device
from lensx.errors import LensxError
from lensx.store.plan import digest
from lensx.store.reader import open_stores, store_name


def train_detector(
    stores: Any,
    out: str | os.PathLike,
    *,
    method: str = "probe",
    rows: int | None = None,
    epochs: int | None = None,
    support: int | None = None,
    seed: int = 0,
    device: Any = None,
) -> Detector:
    """Learns from one store or several whether a model's first word is the answer's, and saves that in `out`.

    `method` is "probe" or "factoscope"; `epochs` and `support` are the latter's. `rows` caps the training rows.
    """
    began = time.monotonic()
    options = {name: value for name, value in [("epochs", epochs), ("support", support)] if value is not None}
    if method not in METHODS:
        raise LensxError(f"Unknown method {method!r}. Use one of: {', '.join(METHODS)}.")
    if options and method != "factoscope":
        raise LensxError(f"--{next(iter(options))} goes with --method factoscope. Drop one, or add the other.")
    require_sizes(rows=rows, epochs=epochs, support=support)
    datasets = open_stores(stores)
    for other in datasets[1:]:
        refuse_other(datasets[0].attrs, other.attrs, store_name(datasets[0]), store_name(other))
    request: dict[str, Any] = {
        "method": method,
        "owner": {name: datasets[0].attrs[name] for name in OWNER},
        "seed": seed,
    }
    request |= {"k": min(10, *(dataset.sizes["k"] for dataset in datasets)), "options": options | {"rows": rows}}
    request |= {"stores": list(map(describe, datasets)), "adapted": []}
    if is_taken(out, request):
        log.info(f"{out} is already trained.")
        return load_detector(out)

    examples = split(read_examples(datasets), seed)
    counts = {kind: int((examples["kind"] == kind).sum()) for kind in KINDS}
    log.info("The first words: {:,} right, {:,} fillers and {:,} wrong facts.".format(*counts.values()))
    drawn = capped(draw_mixes(examples, seed), rows)
    require_enough(examples, drawn, list(SHARES))
    sizes = {side: len(side_of(drawn, side)) for side in SHARES}
    log.info("Balanced, and split by fact: {:,} rows to train, {:,} to validate, {:,} to test.".format(*sizes.values()))

    Path(out).mkdir(parents=True, exist_ok=True)  # now, so that a path that cannot be made costs no training
    trained_on = [ALL_WRONG, NATURAL] if method == "probe" else [ALL_WRONG]
    needed = pd.concat([side_of(drawn, TRAIN, *trained_on), side_of(drawn, VALIDATION, *MIXES)])
    states = InnerStates(datasets, needed, arrays_for(method, datasets), request["k"], choose_device(device))
    fitted = fit(METHODS[method], states, needed, seed, **options)
    training = {"answers": counts, "rows": sizes, "seconds": round(time.monotonic() - began, 1)}
    detector = Detector(request, *fitted, remember(examples), training)
    detector.save(out)
    log.info(f"Wrote {out} in {training['seconds']:,.1f} s.")
    return detector


def adapt_detector(
    detector: Any, stores: Any, out: str | os.PathLike, *, support: int = SUPPORT, device: Any = None
) -> Detector:
    """A copy with the same weights, adapted to the stores' domain by `support` of their rows, half of them right."""
    require_sizes(support=support)
    detector, datasets = load_detector(detector), open_stores(stores)
    detector.refuse_other_stores(datasets)
    step = {"stores": list(map(describe, datasets)), "support": support}
    request = detector.request | {"adapted": [*detector.request["adapted"], step]}
    if is_taken(out, request):
        log.info(f"{out} is already adapted.")
        return load_detector(out)

    examples = recall_sides(read_examples(datasets), detector.seen)
    examples = examples[examples["side"] == TEST]
    # Whole facts at random, until there are enough of both classes. The other facts can still be tested on.
    counts = pd.crosstab(examples["group"], examples["kind"] == RIGHT).sample(frac=1, random_state=request["seed"])
    taken = counts.index[(counts.cumsum() - counts).min(axis=1) < support // 2]
    examples = examples.assign(side=examples["group"].isin(taken).map({True: VALIDATION}))
    drawn = draw_mixes(examples.dropna(subset="side"), request["seed"])
    require_enough(examples, drawn, [VALIDATION])
    states = InnerStates(datasets, drawn, detector.scorer.arrays, request["k"], choose_device(device))
    fitted = adapted(Fitted(detector.scorer.to(states.device), detector.calibration), states, drawn, support)
    result = replace(detector, request=request, seen=remember(examples, detector.seen), **fitted._asdict())
    result.save(out)
    log.info(f"Wrote {out}, adapted with {len(taken):,} facts.")
    return result


def arrays_for(method: str, datasets: list[xr.Dataset]) -> list[str]:
    return list(FEATURES.values()) if method == "factoscope" else probe_arrays(datasets)


def describe(dataset: xr.Dataset) -> dict[str, str]:
    """Where a store is, and a hash by which to know its rows elsewhere."""
    content = [dataset.attrs[name] for name in ("prompts", "generate", "dtype")]
    return {"store": dataset.attrs["store"], "digest": digest([content, digest(dataset["prompt"].values.tolist())])}


def require_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and size < (least := 1 if name == "epochs" else 2 * FEWEST):
            raise LensxError(f"--{name} must be at least {least}.")
