"""The labelled prompts of stores, as a table with one line per distinct prompt."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from lensx.console import log
from lensx.detector.labels import KINDS, kind_of
from lensx.errors import LensxError
from lensx.prompts.paraphrases import FACT_COLUMNS, infer_facts
from lensx.prompts.tables import find_column
from lensx.store.reader import store_name
from lensx.store.tables import Tables

HOW_TO_EXTRACT = "Extract prompts that have answers, with --generate 4 --save mlp."


def read_examples(datasets: Sequence[xr.Dataset]) -> pd.DataFrame:
    """Its columns are `store`, `row`, `text`, `answer`, `said`, `kind`, `relation`, `fact` and `group`.

    A prompt with several answers is right if it gives any. Facts that share a prompt share their `group`.
    """
    table = pd.concat([_of_store(dataset).assign(store=i) for i, dataset in enumerate(datasets)], ignore_index=True)
    if (unnamed := table["fact"].isna()).any():
        log.info(f"{unnamed.sum():,} prompts have no `fact_id`, so their paraphrases are found by their words.")
        inferred = list(infer_facts(lambda: zip(table["text"], table["answer"])))
        table["fact"] = table["fact"].where(~unnamed, inferred)

    facts, texts = (pd.factorize(table[name])[0] for name in ("fact", "text"))
    links = sparse.coo_array((np.ones(len(table)), (facts, len(table) + texts)), (2 * len(table),) * 2)
    table["group"] = sparse.csgraph.connected_components(links, directed=False)[1][facts]

    best_first = table["kind"].map({KINDS[0]: 0, KINDS[1]: 2, KINDS[2]: 2}).fillna(1).sort_values(kind="stable")
    table = table.loc[best_first.index].drop_duplicates("text").sort_index()
    if undecided := table["kind"].isna().sum():
        log.info(f"Left out {undecided:,} prompts whose first word is cut off, or is only the answer's article.")
    return table.dropna(subset="kind").reset_index(drop=True)


def _of_store(dataset: xr.Dataset) -> pd.DataFrame:
    tables, generated = Tables.of(dataset), dataset.attrs["generate"]
    if not generated or "answer" not in tables.own:
        lacks = "answers" if generated else "generated text"
        raise LensxError(f"{store_name(dataset)} has no {lacks}, so nothing can be labelled. {HOW_TO_EXTRACT}")
    places = pd.DataFrame({name: dataset[name].values for name in ("prompt", "position")}).rename_axis("row")
    # The prompt's last token is the first row of a generation, and otherwise the last.
    keep: Any = "first" if dataset.attrs["positions"] == "generated" else "last"
    places = places.sort_values(["prompt", "position"]).drop_duplicates("prompt", keep=keep).reset_index()
    prompts = places["prompt"].to_numpy()

    def column(*names: str) -> list[str | None]:
        found = find_column(tuple(tables.own), names)
        values = tables.column(prompts, found).to_pylist() if found else [None] * len(prompts)
        return [None if value is None else str(value) for value in values]

    spoken = tables.tokens(prompts, ["generated_ids", "generated_text"])
    table = pd.DataFrame({name: column(name) for name in ("text", "answer", "relation")}, dtype=object)
    table["fact"] = pd.Series(column(*FACT_COLUMNS), dtype=object)
    table = table.assign(row=places["row"], said=spoken["generated_text"].to_pylist())
    table["cut_off"] = spoken["generated_ids"].combine_chunks().value_lengths().to_numpy() == generated
    table = table.dropna(subset="answer")
    table["kind"] = list(map(kind_of, table["said"], table["answer"], table.pop("cut_off")))
    return table.assign(relation=table["relation"].where(table["relation"].notna(), store_name(dataset)))
