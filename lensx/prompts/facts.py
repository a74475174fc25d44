"""Fact-recall prompts from files in MQuAKE's format."""

import hashlib
from collections.abc import Iterator
from typing import Any

from lensx.prompts.files import Paths, find_files
from lensx.prompts.tables import as_text, cell, read_rows


def facts(files: Paths) -> Iterator[dict[str, Any]]:
    """Each distinct `cloze` and `answer` of the cases' `single_hops`."""
    seen: set[bytes] = set()
    for file in find_files(files):
        for line, case in read_rows(file, ["single_hops"]):
            hops = cell(case, "single_hops")
            if not isinstance(hops, list) or not all(isinstance(hop, dict) for hop in hops):
                raise file.error(line, "a case needs a list of `single_hops`, as in MQuAKE.")
            for hop in hops:
                text, answer = (
                    as_text("" if (x := cell(hop, name)) is None else x).strip() for name in ("cloze", "answer")
                )
                if not (text and answer):
                    raise file.error(line, "one of this case's `single_hops` lacks its `cloze` or `answer`.")
                if (key := hashlib.sha256(repr((text, answer)).encode()).digest()[:16]) not in seen:
                    seen.add(key)
                    yield {"text": text, "answer": answer}
