"""Groups rows by the part of speech of the predicted word, in its context."""

import functools
import threading
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr

from lensx.analyses.results import final_prediction
from lensx.analyses.tally import Groups
from lensx.errors import LensxError, require
from lensx.store.reader import require_array
from lensx.store.tables import Tables

PIPELINE = "en_core_web_sm"
DRAWN = ["DET", "ADP", "PUNCT", "ADJ", "VERB", "NOUN"]
OTHERS = ["ADV", "AUX", "CCONJ", "INTJ", "NUM", "PART", "PRON", "PROPN", "SCONJ", "SYM", "X"]
LABELS = [*DRAWN, *OTHERS, "continues a word", "whitespace"]
CONTEXT = 32  # tokens; the tagger looks four words back
_TAGGING = threading.Lock()


def by_part_of_speech(dataset: xr.Dataset) -> Groups:
    _tagger()
    prompt, position = (dataset[name].chunk().data for name in ("prompt", "position"))
    texts = dask.delayed(require_array(dataset, "token_text").values, traverse=False)
    shared = (Tables.of(dataset), texts)
    codes = da.map_blocks(_tags, prompt, position, final_prediction(dataset), *shared, meta=np.empty(0, np.int16))
    return Groups("pos", LABELS, codes, f"Parts of speech are model-labelled, by spaCy's {PIPELINE}.", DRAWN)


@functools.cache
def _tagger() -> Any:
    try:
        return require("spacy", "pos").load(PIPELINE, exclude=["parser", "ner", "lemmatizer", "senter"])
    except OSError as error:
        raise LensxError(f"spaCy's English model is missing. Run: python -m spacy download {PIPELINE}") from error


def _tags(
    prompt: np.ndarray, position: np.ndarray, predicted: np.ndarray, tables: Tables, texts: np.ndarray
) -> np.ndarray:
    distinct, inverse = np.unique(prompt, return_inverse=True)
    sequences = tables.sequences(distinct)
    codes, asked = np.empty(len(prompt), np.int16), []
    for row, (owner, at, word) in enumerate(zip(inverse, position, texts[predicted])):
        context = "".join(texts[sequences[owner][: at + 1][-CONTEXT:]])
        if not word.strip():
            codes[row] = LABELS.index("whitespace")
        elif word[0].isalnum() and context[-1:].isalnum():
            codes[row] = LABELS.index("continues a word")
        else:
            asked.append((context + word, (row, len(context + word) - len(word.lstrip()))))
    with _TAGGING:
        for document, (row, start) in _tagger().pipe(asked, as_tuples=True, batch_size=256):
            tag = next(token.pos_ for token in reversed(document) if token.idx <= start)
            codes[row] = LABELS.index(tag if tag in LABELS else "X")
    return codes
