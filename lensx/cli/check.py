"""`lensx check`."""

import os
from typing import Any

import click

import lensx
from lensx.cli import options
from lensx.cli.printing import print_records
from lensx.console import log, visible
from lensx.errors import LensxError


@click.command()
@click.argument("detector", metavar="DIR")
@click.argument("text", required=False, metavar='["PROMPT"]')
@click.option("--prompts", multiple=True, metavar="FILE", help="A file, glob or URL of prompts; may be repeated.")
@click.option("--generate", default=12, show_default=True, type=options.POSITIVE, help="Tokens to generate.")
@options.text_column
@options.limit
@options.truncate
@options.detectors_model
@click.option("--lens", help="Where the detector's lens is now, if it has moved.")
@options.placement
@click.option(
    "--format", "format_", type=click.Choice(["table", "csv", "json"]), help="[default: table; for a file, json]"
)
def check(text: str | None, prompts: tuple[str, ...], format_: str | None, **given: Any) -> None:
    """Generate, and mark each word with its probability of being factual."""
    from lensx.prompts.files import find_files

    if (text is None) == (not prompts):
        raise LensxError('Give either "PROMPT" or --prompts FILE.')
    if text and os.path.isfile(text):
        raise LensxError(f"{text} is a file. To check its prompts, give it as --prompts {text}")
    table = lensx.check(prompts=find_files(prompts) or text, **given)
    if (format_ := format_ or ("json" if prompts else "table")) != "table":
        print_records(table.astype(object).where(table.notna(), None).to_dict("records"), format_)
        return
    for _, words in table.groupby("prompt"):
        click.echo(_marked(words))
    log.info("After each word is its probability of being factual. Green is above 0.5.")


def _marked(words: Any) -> str:
    line, said, at = visible(words["text"].iloc[0]), words["generated"].iloc[0], 0
    for word in words.dropna(subset="word").itertuples():
        colour = "green" if word.probability > 0.5 else "red"
        line += visible(said[at : word.start]) + click.style(visible(word.word), colour, bold=True)
        line += click.style(f"[{word.probability:.2f}]", dim=True)
        at = word.start + len(word.word)
    return line + visible(said[at:])


COMMANDS = [check]
