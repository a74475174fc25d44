"""Target prompts, each paired with the source whose states are patched into it."""

from collections.abc import Iterator
from typing import Any

from lensx.errors import LensxError
from lensx.prompts.records import Prompts, Record


class Pairs(Prompts):
    """The i-th target gets the i-th source. Sources start over if there are fewer, so every target is used."""

    def __init__(self, source: Any, target: Any, text_column: str | None = None, limit: int | None = None) -> None:
        super().__init__(target, text_column, limit)
        self.sources = Prompts(source, text_column)

    def records(self, skip_empty: bool = False) -> Iterator[Record]:
        sources = iter(self.sources)
        for target in super().records():
            source = next(sources, None) or next(sources := iter(self.sources), None)
            if source is None:
                raise LensxError("There are no source prompts.")
            for record in (source, target):
                if not record.fields.get("options"):
                    raise record.error("patching needs `options`. `lensx prompts choices` writes such prompts.")
            added = {"source_text": source.text, "source_options": source.fields["options"]}
            yield target._replace(fields=target.fields | added)


def source_of(pair: Record) -> Record:
    return pair._replace(fields={"text": pair.fields["source_text"], "options": pair.fields["source_options"]})
