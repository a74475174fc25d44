"""What every analysis returns: a lazy dataset whose attributes say what it is. And its flat table."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import dask
import dask.array as da
import pandas as pd
import xarray as xr

from lensx.analyses.tally import Groups
from lensx.store.reader import store_name


def best_tokens(dataset: xr.Dataset) -> xr.DataArray:
    return dataset["top_id"].isel(k=0)


def final_prediction(dataset: xr.Dataset) -> da.Array:
    return best_tokens(dataset).isel(layer=-1).chunk().data


def described(result: xr.Dataset, analysis: str, dataset: xr.Dataset, groups: Groups, *notes: str | None) -> xr.Dataset:
    source = dataset.attrs
    partial = f"The store is not finished: this is of {source['partial']}." if "partial" in source else None
    return result.assign_attrs(
        analysis=analysis,
        model=source.get("model", ""),
        lens=source.get("lens", ""),
        store=store_name(dataset),
        by=groups.name or "",
        drawn=list(groups.drawn or groups.labels),
        notes=list(dict.fromkeys(filter(None, [*notes, groups.note, partial]))),
    )


def computed(results: Any) -> list[xr.Dataset]:
    """Computes them together, and drops groups that have no row."""
    done = []
    for result in dask.compute(*results):
        if (by := result.attrs["by"]) and result["n"].any():
            result = result.isel({by: result["n"].any([dim for dim in result["n"].dims if dim != by]).values})
        done.append(result)
    return done


def table(*results: xr.Dataset) -> pd.DataFrame:
    """One row per cell of each result, with its model, lens and store."""
    frames = []
    for result in computed(results):
        frame = result.to_dataframe(list(result["n"].dims)).reset_index()
        frame = frame[[*result["n"].dims, *(c for c in result.coords if c not in result.dims), *result.data_vars]]
        frames.append(frame.assign(**{name: result.attrs[name] for name in ("model", "lens", "store")}))
    return pd.concat(frames, ignore_index=True)


def model_and_lens(source: Mapping[Any, Any]) -> str:
    return f"{PurePosixPath(source['model']).name}, {source['lens']} lens"


def title(result: xr.Dataset, among: list[xr.Dataset]) -> str:
    """Names the store too where model and lens do not tell results apart."""
    names = [model_and_lens(r.attrs) for r in (result, *among)]
    return names[0] + (f" ({result.attrs['store']})" if names.count(names[0]) > 2 else "")
