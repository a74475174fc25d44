"""Works out which prompts paraphrase one fact, where the records do not say.

Paraphrases share their answer and their subject. A subject's words are in few prompts and go with few answers, unlike
a template's, so a prompt's rarest word stands for its subject. Two facts that share that word and an answer are
taken for one, which is the harmless mistake when facts are split between training and testing.
"""

import collections
from collections.abc import Callable, Iterable, Iterator

from lensx.prompts.answers import first_word, words

FACT_COLUMNS = ("fact_id", "fact")  # where records do say
Pairs = Iterable[tuple[str, str]]  # of a prompt and its answer


def _stems(text: str) -> set[str]:
    return {word.rstrip("s") or word for word in words(text)}  # some data sets write "Curie's" as "Curies"


def _name(stem: str, answer: str) -> str:
    return f"{stem}: {first_word(answer)}"


def possible_facts(text: str, answer: str) -> list[str]:
    """Every name that this prompt's fact could get, whichever prompts came with it."""
    return [_name(stem, answer) for stem in _stems(text)]


def infer_facts(pairs: Callable[[], Pairs]) -> Iterator[str]:
    """The name of each pair's fact. `pairs` is read twice."""
    prompts: collections.Counter[str] = collections.Counter()
    answers: dict[str, set[str]] = collections.defaultdict(set)
    for text, answer in pairs():
        stems, said = _stems(text), first_word(answer)
        prompts.update(stems)
        for stem in stems:
            answers[stem].add(said)
    # The count alone would mislead in a file with fewer facts than templates.
    commonness = {stem: (count * min(len(answers[stem]), 3) ** 2, stem) for stem, count in prompts.items()}
    for text, answer in pairs():
        yield _name(min(_stems(text), key=commonness.__getitem__, default=text), answer)
