"""Groups the tokens of recalled facts by the fact's length and their place in it."""

import os
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr

from lensx.analyses.results import final_prediction
from lensx.analyses.tally import Groups
from lensx.errors import LensxError
from lensx.prompts.answers import states_answer
from lensx.prompts.files import find_files
from lensx.prompts.tables import as_text, cell, read_rows
from lensx.store.reader import require_array
from lensx.store.tables import Tables

LONGEST = 3
LABELS = [f"token {place} of {length}" for length in range(1, LONGEST + 1) for place in range(1, length + 1)]


def _code(length: np.ndarray, place: np.ndarray) -> np.ndarray:
    """`place` counts from 0."""
    return np.where((place < length) & (length <= LONGEST), length * (length - 1) // 2 + place, -1).astype(np.int16)


def by_fact_token(dataset: xr.Dataset, whole: bool) -> Groups:
    if dataset.attrs["positions"] != "answer":
        raise LensxError("Grouping by fact token needs a row per answer token. Extract with --positions answer.")
    prompt = dataset["prompt"].chunk().data
    right = final_prediction(dataset) == dataset["target_id"].data
    both = da.stack([prompt, right], 1).rechunk({1: -1})
    if len(both) < LONGEST:
        codes = da.from_array(_fact_codes(both.compute(), whole))
    else:
        codes = both.map_overlap(_fact_codes, {0: LONGEST}, "none", whole=whole, drop_axis=1, dtype=np.int16)
    which = "answers that the model gets wholly right" if whole else "each token that the model gets right"
    return Groups("fact_token", LABELS, codes, f"Of {which}, under teacher forcing.")


def _fact_codes(both: np.ndarray, whole: bool) -> np.ndarray:
    prompt, right = both.T
    starts = np.flatnonzero(np.diff(prompt, prepend=-1))
    lengths = np.diff(starts, append=len(prompt))
    if whole:
        right = np.repeat(np.minimum.reduceat(right, starts), lengths)
    codes = _code(np.repeat(lengths, lengths), np.arange(len(prompt)) - np.repeat(starts, lengths))
    return np.where(right, codes, -1).astype(np.int16)


def by_wrong_fact(dataset: xr.Dataset, judge: str | os.PathLike) -> Groups:
    """`judge` is a column of the prompts, or a file from `lensx judge`. It gives the words that state the fact."""
    tables = Tables.of(dataset)
    if dataset.attrs["positions"] != "generated" or "answer" not in tables.own:
        raise LensxError("Wrong facts need prompts with answers. Extract with --positions generated --generate 6.")
    judged: Any = os.fspath(judge)
    note = f"Facts are marked by the column {judged!r}."
    if judged not in tables.own:
        if "." not in judged:
            raise LensxError(f"The prompts have no column {judged!r}. Give --judge a column, or a `lensx judge` file.")
        judged, note = _read_judgements(judged)
    texts = require_array(dataset, "token_text").values
    shared = (tables, dask.delayed(texts, traverse=False), dask.delayed(judged, traverse=False))
    prompt, position = (dataset[name].chunk().data for name in ("prompt", "position"))
    return Groups(
        "wrong_fact", LABELS, da.map_blocks(_wrong_codes, prompt, position, *shared, meta=np.empty(0, np.int16)), note
    )


def _read_judgements(path: str) -> tuple[dict[int, str], str]:
    judged, judges = {}, set()
    for file in find_files(path):
        for line, row in read_rows(file, ["record"]):
            if not as_text(record := cell(row, "record")).isdecimal():
                raise file.error(line, "`record` must be the number of a prompt in the store, from 0.")
            if fact := cell(row, "fact"):
                judged[int(record)] = as_text(fact)
            judges.add(cell(row, "judge"))
    by = ", ".join(sorted(map(str, judges - {None})))
    return (judged, f"Facts are model-labelled, by {by}." if by else f"Facts are marked by {os.path.basename(path)}.")


def _wrong_codes(
    prompt: np.ndarray, position: np.ndarray, tables: Tables, texts: np.ndarray, judged: Any
) -> np.ndarray:
    distinct, inverse = np.unique(prompt, return_inverse=True)
    tokens = tables.tokens(distinct, ["token_ids", "generated_ids", "generated_text"])
    answers = tables.column(distinct, "answer").to_pylist()
    facts = (
        tables.column(distinct, judged).to_pylist() if isinstance(judged, str) else map(judged.get, distinct.tolist())
    )
    lengths, firsts = np.zeros((2, len(distinct)), int)
    for i, (given, generated, said, answer, fact) in enumerate(zip(*tokens.columns, answers, facts)):
        said, fact, firsts[i] = said.as_py(), str(fact or "").strip(), len(given) - 1
        if fact and answer and not states_answer(said, answer):
            if fact not in said:
                raise LensxError(f"Record {distinct[i]}: the fact {fact!r} is not in {said!r}. Judge this store again.")
            # In bytes, as a token may hold part of a character, which its text spells as \xNN.
            sizes = np.cumsum([len(text.encode()) - 3 * text.count("\\x") for text in texts[generated.as_py()]])
            lengths[i] = np.searchsorted(sizes, len(said[: said.index(fact) + len(fact)].encode())) + 1
    return _code(lengths[inverse], position - firsts[inverse])
