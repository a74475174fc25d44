"""`lensx prompts`: builds prompt files."""

from typing import Any

import click

import lensx
from lensx.cli import options
from lensx.console import log
from lensx.errors import LensxError


@click.group()
def prompts() -> None:
    """Build prompt files from corpora, fact tables and tasks."""


def _builder(*aliases: str) -> options.Decorator:
    return options.together(
        prompts.command(),
        click.argument("files", nargs=-1, metavar="FILE..."),
        click.option(*aliases, "more", multiple=True, hidden=True),
        click.option("--out", required=True, metavar="FILE", help="Where to write the prompts, as JSON Lines."),
        options.limit,
    )


def _build(
    build: Any, files: tuple[str, ...], more: tuple[str, ...], out: str, limit: int | None, **given: Any
) -> None:
    from lensx.prompts.files import find_files
    from lensx.prompts.writing import write_records

    found = find_files(files + more)
    if not found:
        raise LensxError("Name at least one input file.")
    options.refuse_overwriting(found, out)
    log.info(f"Wrote {write_records(build(found, **given), out, limit):,} prompts to {out}")


def _items(context: click.Context, option: click.Parameter, text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


@_builder("--corpus")
@click.option("--count", type=options.POSITIVE, metavar="N", help="Keep a uniform sample of N.")
@click.option("--per-paragraph", default=1, show_default=True, type=options.POSITIVE, help="Cuts of each paragraph.")
@options.text_column
@options.seed
def prefixes(**given: Any) -> None:
    """Paragraphs of a corpus, cut at a random word."""
    _build(lensx.prefixes, **given)


@_builder("--data")
def facts(**given: Any) -> None:
    """The single-hop facts of a file in MQuAKE's format."""
    _build(lensx.facts, **given)


@_builder("--data")
@click.option("--task", type=click.Choice(["mmlu", "sst", "mrpc", "entailment"]))
@click.option("--template", help=r"Your own task, such as 'Review: {text}\nMood:'.")
@click.option("--options", "options_", callback=_items, metavar="A,B", help="The options of your own task.")
@click.option("--label-column", metavar="C", help="[default: label or answer]")
@click.option("--labels", callback=_items, metavar="1=A,0=B", help="Which option each label means.")
@click.option("--shots", default=4, show_default=True, type=click.IntRange(0, 1000))
@options.seed
def choices(template: str | None, options_: list[str], labels: list[str], **given: Any) -> None:
    """Few-shot prompts of a task with fixed options."""
    meanings = {label: option for label, _, option in (item.partition("=") for item in labels)}
    _build(
        lensx.choices, template=template and template.replace(r"\n", "\n"), options=options_, labels=meanings, **given
    )


@_builder("--data")
@click.option("--template", multiple=True, help="Such as 'The capital of {country} is'; may be repeated.")
@click.option("--templates", "listed", metavar="FILE", help="Templates, one per line.")
@click.option("--answer-column", default="answer", show_default=True, metavar="C")
@click.option("--relation", metavar="NAME", help="[default: the relation column, else the file's name]")
@options.text_column
def templates(template: tuple[str, ...], listed: str | None, **given: Any) -> None:
    """Facts with a relation and a fact id: a table's rows in templates, or ready prompts with answers."""
    from lensx.prompts.files import find_files

    sources = find_files(listed or [])
    options.refuse_overwriting(sources, given["out"])
    lines = [line.strip() for file in sources for line in file.lines() if line.strip()]
    if listed and not lines:
        raise LensxError(f"{listed} has no templates. Write one per line.")
    _build(lensx.templates, templates=[text.replace(r"\n", "\n") for text in (*template, *lines)], **given)


COMMANDS = [prompts]
