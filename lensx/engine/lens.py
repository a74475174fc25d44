"""Finds, reads and checks lenses: the logit lens, tuned lenses and Jacobian lenses."""

import functools
import hashlib
import json
import os
import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device
from huggingface_hub import constants, hf_hub_download
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lensx.engine import names
from lensx.engine.model import Model, as_model, checksum
from lensx.errors import LensxError, first_line
from lensx.kernels.head import Translators
from lensx.store.plan import digest

PUBLISHED = "AlignmentResearch/tuned-lens"
CONFIG, PARAMETERS = "config.json", "params.pt"
IN_MEMORY = "a TunedLens object"


@dataclass
class Lens:
    name: str  # logit, tuned or jacobian
    source: str | None = None
    config: dict[str, Any] = field(default_factory=dict)  # as in tuned-lens's config.json
    maps: dict[int, tuple[Tensor, Tensor | None]] = field(default_factory=dict, repr=False)  # by layer
    _prepared: tuple[Any, Translators] | None = field(default=None, repr=False)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        tensors = [tensor for layer in sorted(self.maps) for tensor in self.maps[layer]]
        content = digest([sorted(self.maps), checksum(tensors)]) if self.maps else None
        return {"name": self.name, "source": self.source, "hash": content}

    def __str__(self) -> str:
        return f"{self.name} lens" + (f" from {self.source}" if self.source else "")

    @property
    def reloadable(self) -> bool:
        return self.source != IN_MEMORY

    def check_shape(self, model: Model) -> None:
        blocks, hidden = len(model.anatomy.blocks), model.anatomy.hidden
        widths = {
            size for weight, bias in self.maps.values() for t in (weight, bias) if t is not None for size in t.shape
        }
        layers_fit = (
            set(self.maps) == set(range(blocks)) if self.name == "tuned" else set(self.maps) <= set(range(blocks + 1))
        )
        if not (layers_fit and widths <= {hidden}):
            has = f"it has {len(self.maps)} layers of width {max(widths, default=0)}, not {blocks} of {hidden}"
            raise self._for_another_model(has)

    def translators(self, model: Model) -> Translators | None:
        """On the model's device. Refuses a lens that was made for other weights."""
        if not self.maps:
            return None
        if self._prepared is None or self._prepared[0] is not model:
            self._check_owner(model)
            blocks, hidden = len(model.anatomy.blocks), model.anatomy.hidden
            weights = torch.zeros(blocks, hidden, hidden, dtype=model.dtype, device=model.device)
            biases = torch.zeros(blocks, hidden, device=model.device)
            for layer in set(self.maps) - {blocks}:  # the last layer is the model's own prediction
                weight, bias = self.maps[layer]
                weights[layer] = weight
                biases[layer] = 0 if bias is None else bias
            self._prepared = (model, Translators(weights, biases))
        return self._prepared[1]

    def _check_owner(self, model: Model) -> None:
        stated, made_for = self.config.get("unembed_hash"), self.config.get("base_model_name_or_path") or ""
        if stated and stated == unembed_hash(model):
            return
        named = Path(made_for).name.casefold() == Path(model.name).name.casefold()
        # The hash is of printed, rounded weights, so a copy of the right model in another dtype can miss it.
        # Then the name decides: for a model that we run in 16 bits, and for a lens published under that name.
        published = str(self.source).startswith(PUBLISHED) and _is_as_published(model)
        revision = self.config.get("base_model_revision") or ""
        rounded = model.dtype != torch.float32 and (len(revision) != 40 or revision == model.revision)  # 40: a commit
        if stated and not (named and (rounded or published)):
            raise self._for_another_model(f"its hash of the head, taken from {made_for or 'its model'}, differs")
        if made_for and not named:
            raise self._for_another_model(f"it names {made_for}, not {model.name}")

    def _for_another_model(self, evidence: str) -> LensxError:
        return LensxError(f"The {self} was made for another model: {evidence}. `lensx lens train` fits one.")


def unembed_hash(model: Model) -> str:
    """tuned-lens's name for a head: a hash of how NumPy prints it, which is only its corners."""
    head: Any = model.runner.anatomy.head
    with align_module_device(head):
        weight = head.weight if isinstance(head.weight, Tensor) else model.runner.head.weight
        if weight.numel() > 1000 and min(weight.shape) > 6:
            edges = [0, 1, 2, 3, -3, -2, -1]
            weight = weight[edges][:, edges]
        values = weight.detach().float().cpu().numpy()
    with np.printoptions(
        threshold=min(values.size - 1, 1000) if values.shape == (7, 7) else 1000, edgeitems=3, linewidth=75
    ):
        return hashlib.sha256(np.array_str(values, precision=1).encode()).hexdigest()


def cache_folder(model: Model) -> Path:
    """Where `lens train` keeps a model's lenses when it is given no --out."""
    home = Path(os.environ.get("LENSX_HOME") or Path(constants.HF_HOME).parent / "lensx")
    owner = digest([model.name, model.revision, model.identity["weights"]])[:12]
    return home / "lenses" / f"{Path(model.name).name}-{owner}"


def load_lens(lens: Any, model: Any) -> Lens:
    """`lens` is "auto", "logit", "tuned", a folder, a file, a hub id, a `TunedLens` or a `Lens`."""
    model = as_model(model)
    if hasattr(lens, "layer_translators"):
        lens = _tuned(lens.layer_translators.state_dict(), lens.config.to_dict(), IN_MEMORY)
    elif not isinstance(lens, Lens):
        lens = _find(os.fspath(lens), model)
    lens.check_shape(model)
    return lens


def _find(name: str, model: Model) -> Lens:
    if name == "logit":
        return Lens("logit")
    if name not in ("auto", "tuned"):
        path = Path(name).expanduser()
        found = (
            _read(path)
            if path.exists()
            else _download(name.removeprefix(f"{PUBLISHED}/lens/")) or _download(name, repository=name)
        )
        if found is None:
            raise LensxError(f"There is no lens {name!r}. Give auto, logit, tuned, a folder, a file or a hub id.")
        return found
    if cached := list(cache_folder(model).glob(f"*/{CONFIG}")):
        return _read(max(cached, key=lambda config: config.stat().st_mtime_ns).parent)
    published = _download(model.name.removeprefix("openai-community/")) if _is_as_published(model) else None
    if published is None and name == "tuned":
        fix = f"Fit one with: lensx lens train --model {model.name} --corpus FILE"
        raise LensxError(f"No tuned lens for {model.name} is cached, or published where it can be reached. {fix}")
    return published or Lens("logit")


def _is_as_published(model: Model) -> bool:
    """Whether it is a hub model's main branch, and not a folder or an earlier checkpoint."""
    if not model.revision or Path(model.name).is_absolute():
        return False
    try:
        return names.resolve(model.name)[1] == model.revision
    except LensxError:
        return False


def _download(name: str, repository: str | None = None) -> Lens | None:
    where: dict[str, Any] = {"repo_id": repository}
    if repository is None:
        where = {"repo_id": PUBLISHED, "repo_type": "space", "subfolder": f"lens/{name}"}
    try:
        files = [hf_hub_download(filename=file, **where) for file in (CONFIG, PARAMETERS)]
    except (OSError, ValueError, hub_errors.EntryNotFoundError):
        return None
    return _read(Path(files[0]).parent, repository or f"{PUBLISHED}/lens/{name}")


def _read(path: Path, source: str | None = None) -> Lens:
    source = source or str(path.resolve())
    if path.is_dir():
        jacobians = [*path.glob("*.pt"), *path.glob("*.safetensors")]
        path = path / PARAMETERS if (path / PARAMETERS).exists() or len(jacobians) != 1 else jacobians[0]
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        if "J" in state:
            return _jacobian(state, source)
        return _tuned(state, json.loads((path.parent / CONFIG).read_text("utf-8-sig")), source)
    except pickle.UnpicklingError as error:
        raise LensxError(
            f"{path} holds more than tensors, and lensx unpickles nothing else. Save only them."
        ) from error
    except (
        OSError,
        RuntimeError,
        ValueError,
        KeyError,
        TypeError,
        EOFError,
        SafetensorError,
        zipfile.BadZipFile,
    ) as error:
        raise LensxError(f"Cannot read {source} as a tuned or Jacobian lens: {first_line(error)[:200]}") from error


def _tuned(state: dict[str, Tensor], config: dict[str, Any], source: str) -> Lens:
    layers = range(config["num_hidden_layers"])
    return Lens("tuned", source, config, {i: (state[f"{i}.weight"], state.get(f"{i}.bias")) for i in layers})


def _jacobian(state: dict[str, Any], source: str) -> Lens:
    """`h @ J.T` on block i's output, which is our layer i + 1. Other layers are read as they are."""
    matrices, blocks = state["J"], [int(block) for block in state["source_layers"]]
    by_block = {int(i): j for i, j in matrices.items()} if isinstance(matrices, dict) else dict(zip(blocks, matrices))
    return Lens(
        "jacobian", source, {}, {i + 1: (by_block[i].float() - torch.eye(state["d_model"]), None) for i in blocks}
    )
