"""Prompts for plain next-token prediction: paragraphs of a corpus, cut at a random word."""

import heapq
import random
import re
from collections.abc import Iterator
from typing import Any

from lensx.prompts.records import read_corpus

SHORTEST_PARAGRAPH = 201  # characters
SHORTEST_PREFIX = 15
_WORD_END = re.compile(r"\S(?=\s)")


def prefixes(
    corpus: Any, *, count: int | None = None, per_paragraph: int = 1, text_column: str | None = None, seed: int = 0
) -> Iterator[dict[str, Any]]:
    """In the corpus's order. `count` keeps a uniform sample of that many, and holds only those in memory."""
    rng = random.Random(seed)
    cut = _cuts(corpus, text_column, per_paragraph, rng)
    if count is not None:
        drawn = heapq.nsmallest(count, ((rng.random(), place, record) for place, record in enumerate(cut)))
        cut = (record for _, _, record in sorted(drawn, key=lambda item: item[1]))
    return cut


def _cuts(corpus: Any, text_column: str | None, per_paragraph: int, rng: random.Random) -> Iterator[dict[str, Any]]:
    for document, text in enumerate(read_corpus(corpus, text_column)):
        for paragraph in map(str.strip, text.split("\n")):
            if len(paragraph) >= SHORTEST_PARAGRAPH:
                ends = [match.end() for match in _WORD_END.finditer(paragraph)]
                for end in rng.sample(ends, min(per_paragraph, len(ends))):
                    if end >= SHORTEST_PREFIX:
                        yield {"text": paragraph[:end], "document": document}
