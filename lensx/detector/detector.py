"""A trained detector, what it belongs to, and its folder."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xarray as xr
from safetensors import torch as safetensors

from lensx.detector.factoscope import Factoscope
from lensx.detector.memory import Seen
from lensx.detector.probe import Probe
from lensx.detector.scorer import Calibration, Scorer
from lensx.errors import LensxError
from lensx.paths import PARTIAL, replacing
from lensx.store.plan import digest
from lensx.store.reader import store_name

FORMAT = 1
RECORD, WEIGHTS = "detector.json", "weights.safetensors"
SCORERS: dict[str, Any] = {"probe": Probe, "factoscope": Factoscope}
# Of a store's attributes. The dtype is not among them: a detector from a GPU's store serves on a laptop.
OWNER = ("model", "revision", "weights", "tokenizer", "lens", "lens_source", "lens_hash", "chat")


@dataclass
class Detector:
    request: dict[str, Any]  # `method`, `owner`, `k`, `seed`, `options`, and the `stores` that it was trained on
    scorer: Scorer
    calibration: Calibration
    seen: Seen
    training: dict[str, Any]  # how it went

    @property
    def method(self) -> str:
        return self.request["method"]

    def refuse_other_stores(self, datasets: list[xr.Dataset]) -> None:
        for dataset in datasets:
            refuse_other(self.request["owner"], dataset.attrs, "The detector", store_name(dataset))
            if dataset.sizes["k"] < (k := self.request["k"]):
                raise LensxError(
                    f"The detector reads {k} tokens a layer. Extract {store_name(dataset)} with --top-k {k}."
                )

    def save(self, out: str | os.PathLike) -> None:
        """Into a new or empty folder."""
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.scorer.state_dict().items()}
        weights = safetensors.save(tensors | {f"seen.{name}": torch.tensor(x) for name, x in self.seen.items()})
        record = {"format": FORMAT, **self.request, "features": self.scorer.arrays, "settings": self.scorer.settings}
        record |= {"calibration": self.calibration, "training": self.training}
        record["sha256"] = hashlib.sha256(weights).hexdigest()
        if is_taken(out, self.request):  # by another process, while this one trained
            return
        with replacing(Path(out, WEIGHTS)) as weights_file, replacing(Path(out, RECORD)) as record_file:
            weights_file.write_bytes(weights)
            record_file.write_text(json.dumps(record | {"digest": digest(record)}, indent=1))


def refuse_other(ours: Mapping[str, Any], theirs: Mapping[str, Any], us: str, them: str) -> None:
    """Both are as a store's attributes."""

    def differ(*names: str) -> bool:
        return any(ours[name] != theirs[name] for name in names)

    def model(of: Mapping[str, Any]) -> str:
        version = f"in memory, {of['weights'][:8]}" if of["weights"] else f"revision {of['revision'][:8]}"
        return f"{of['model']} ({version})"

    def lens(of: Mapping[str, Any]) -> str:
        return f"the {of['lens']} lens" + (f" {of['lens_source']} ({of['lens_hash'][:8]})" if of["lens_hash"] else "")

    if differ("model", "revision", "weights"):
        raise LensxError(f"{us} is of another model than {them}: {model(ours)}, not {model(theirs)}. Use one model.")
    if differ("tokenizer"):
        raise LensxError(f"{us} has another tokenizer than {them}. Use the model's own for both.")
    if differ("lens_hash"):
        raise LensxError(f"{us} has another lens than {them}: {lens(ours)}, not {lens(theirs)}. Use one --lens.")
    if differ("chat"):
        raise LensxError(
            f"Only one of {us.replace('The ', 'the ')} and {them} uses --chat. Use it for both or neither."
        )


def is_taken(out: str | os.PathLike, request: Mapping[str, Any]) -> bool:
    """Whether `out` holds the detector that is asked for. Anything else there is refused, and left alone."""
    folder = Path(out)
    if "://" in str(out):
        raise LensxError(f"A detector is saved in a local folder, not at {out}. Choose another --out.")
    if (folder / RECORD).exists():
        if load_detector(folder).request != request:
            raise LensxError(f"{out} holds a detector of other stores or options. Choose another --out.")
        return True
    if folder.is_file() or any(not file.name.startswith(PARTIAL) for file in folder.glob("*")):
        raise LensxError(f"{out} is in use, and is not a detector. Give a new folder as --out.")
    return False


def load_detector(source: Any) -> Detector:
    """Reads JSON and tensors, and runs nothing."""
    if isinstance(source, Detector):
        return source
    folder = Path(source)
    if not (folder / RECORD).is_file():
        raise LensxError(f"{source} is not a detector: it has no {RECORD}. `lensx detector train` makes one.")
    try:
        record = json.loads((folder / RECORD).read_bytes())
        if record["format"] > FORMAT:
            raise LensxError(
                f"{source} has detector format {record['format']}, and this lensx reads {FORMAT}. Upgrade."
            )
        weights = (folder / WEIGHTS).read_bytes()
        if record.pop("digest") != digest(record) or record["sha256"] != hashlib.sha256(weights).hexdigest():
            raise ValueError
    except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
        raise LensxError(f"{source} is damaged: its files are not what was written. Train it again.") from error
    tensors = safetensors.load(weights)
    seen = {name[5:]: tensors.pop(name).numpy() for name in list(tensors) if name.startswith("seen.")}
    with torch.random.fork_rng([]):
        scorer = SCORERS[record["method"]](**record["settings"])
    for name, _ in list(scorer.named_buffers(recurse=False)):  # their sizes follow the data
        setattr(scorer, name, tensors[name])
    scorer.load_state_dict(tensors)
    request = {name: record[name] for name in ("method", "owner", "k", "seed", "options", "stores", "adapted")}
    return Detector(request, scorer.eval(), record["calibration"], seen, record["training"])
