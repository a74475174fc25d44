"""Puts each fact on one side, and draws from each side the mixes of rows that are trained on and measured."""

import numpy as np
import pandas as pd

from lensx.detector.labels import FILLER, RIGHT, WRONG_FACT
from lensx.errors import LensxError

TRAIN, VALIDATION, TEST = "train", "validation", "test"
SHARES = {TRAIN: 0.65, VALIDATION: 0.15, TEST: 0.2}

# The first two have as many wrong rows as right ones in each relation. The last is a uniform sample: on
# the training side, of each class apart, as right rows may be rare.
ALL_WRONG, WRONG_FACTS, NATURAL = MIXES = ("all wrong", "wrong facts", "natural")
MOST_NATURAL = 3000  # rows of a side
FEWEST = 4  # right rows of a side, and as many wrong ones


def split(examples: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Adds `side`. Each side gets its share of every relation's known facts, and of its unknown ones."""
    groups = examples.assign(known=examples["kind"] == RIGHT).groupby("group")
    facts = groups.agg(relation=("relation", "first"), known=("known", "any")).sample(frac=1, random_state=seed)
    facts = facts.sort_values(["known", "relation"], kind="stable")
    # Steps of the golden ratio cover 0 to 1 evenly, however short the run of them.
    places = (np.arange(len(facts)) * 0.6180339887) % 1
    sides = np.array(list(SHARES))[np.searchsorted(np.cumsum(list(SHARES.values()))[:-1], places)]
    return examples.assign(side=examples["group"].map(pd.Series(sides, facts.index)))


def draw_mixes(examples: pd.DataFrame, seed: int) -> pd.DataFrame:
    """The rows that are in any mix, with a column of flags for each, and `right`."""
    rows = examples.sample(frac=1, random_state=seed)
    cell = [rows["side"], rows["relation"]]
    right, fillers, facts = ((rows["kind"] == k).groupby(cell).transform("sum") for k in (RIGHT, FILLER, WRONG_FACT))
    place = rows.groupby([*cell, rows["kind"]]).cumcount()

    def first(of_right: pd.Series, of_facts: pd.Series) -> pd.Series:
        is_right, is_fact = rows["kind"] == RIGHT, rows["kind"] == WRONG_FACT
        return place < np.select([is_right, is_fact], [of_right, of_facts], of_right - of_facts)

    pairs = np.minimum(right, fillers + facts)
    rows[ALL_WRONG] = first(pairs, np.minimum(facts, np.maximum((pairs + 1) // 2, pairs - fillers)))
    rows[WRONG_FACTS] = first(np.minimum(right, facts), np.minimum(right, facts))
    rows["right"] = rows["kind"] == RIGHT
    rows[NATURAL] = rows.groupby(["side", rows["right"] & (rows["side"] == TRAIN)]).cumcount() < MOST_NATURAL
    return rows[rows[list(MIXES)].any(axis=1)]


def side_of(rows: pd.DataFrame, side: str, *mixes: str) -> pd.DataFrame:
    """Its rows that are in any of `mixes`; by default, in the paper's."""
    return rows[(rows["side"] == side) & rows[list(mixes or [ALL_WRONG])].any(axis=1)]


def balanced_sample(rows: pd.DataFrame, most: int) -> pd.DataFrame:
    """At most `most` of shuffled rows, half of them right."""
    return rows[rows.groupby("right").cumcount() < most // 2]


def capped(rows: pd.DataFrame, most: int | None, validation: int | None = None) -> pd.DataFrame:
    """With at most `most` training rows; and by default half as many balanced validation rows, or 200."""
    if most is None:
        return rows
    rows = rows.copy()
    for side, size in [(TRAIN, most), (VALIDATION, validation or max(most // 2, 200))]:
        for mix in MIXES if side == TRAIN else (ALL_WRONG, WRONG_FACTS):
            own = side_of(rows, side, mix)
            rows.loc[own.index.difference(balanced_sample(own, size).index), mix] = False
    return rows[rows[list(MIXES)].any(axis=1)]


def require_enough(examples: pd.DataFrame, rows: pd.DataFrame, sides: list[str]) -> None:
    for side in sides:
        if (pairs := len(side_of(rows, side)) // 2) < FEWEST:
            right = int((examples["kind"] == RIGHT).sum())
            scarce, fix = (
                ("right", "that the model knows") if 2 * right <= len(examples) else ("wrong", "that are harder")
            )
            raise LensxError(
                f"Too few {scarce} answers: the model got {right:,} of {len(examples):,} prompts right, which leaves "
                f"{pairs} right and as many wrong of one relation for the {side} side, and it needs {FEWEST}. "
                f"Add facts {fix}."
            )
