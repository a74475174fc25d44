"""What a detector remembers of its prompts, as hashes: enough never to be tested on a fact that it has met."""

import hashlib
from collections.abc import Iterable

import numpy as np
import pandas as pd

from lensx.detector.splitting import SHARES, TEST
from lensx.prompts.answers import first_word
from lensx.prompts.paraphrases import infer_facts, possible_facts

Seen = dict[str, np.ndarray]  # the prompts of each side; and FACTS, the names of those that are not for testing
FACTS = "facts"


def _hashes(texts: Iterable[str]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(text.encode()).digest()[:8] for text in texts), "<i8")


def _named(examples: pd.DataFrame) -> list[str]:
    """With the answer, since two files may both number their facts from 1."""
    return [f"{fact}\n{first_word(answer)}" for fact, answer in zip(examples["fact"], examples["answer"])]


def remember(examples: pd.DataFrame, before: Seen | None = None) -> Seen:
    """Of examples with a `side`. Those with none only help to tell subjects from templates."""
    used = examples["side"].notna() & (examples["side"] != TEST)
    inferred = pd.Series(infer_facts(lambda: zip(examples["text"], examples["answer"])), examples.index)
    seen = {side: _hashes(examples["text"][examples["side"] == side]) for side in SHARES}
    seen[FACTS] = _hashes([*_named(examples[used]), *inferred[used]])
    return {name: np.union1d(hashes, before[name] if before else hashes) for name, hashes in seen.items()}


def recall_sides(examples: pd.DataFrame, seen: Seen) -> pd.DataFrame:
    """Adds `side`: the one that a prompt had, else the test side. A new paraphrase of a known fact is dropped."""
    prompts, side = _hashes(examples["text"]), pd.Series(TEST, examples.index)
    for name in reversed(SHARES):
        side[np.isin(prompts, seen[name])] = name
    new = examples[(side == TEST) & ~np.isin(prompts, seen[TEST])]
    names = [[own, *possible_facts(*pair)] for own, *pair in zip(_named(new), new["text"], new["answer"])]
    groups = new["group"].to_numpy().repeat(list(map(len, names)))
    met = groups[np.isin(_hashes(name for some in names for name in some), seen[FACTS])]
    tainted = examples["group"].isin(np.append(met, examples["group"][side != TEST]))
    return examples.assign(side=side)[(side != TEST) | ~tainted]
