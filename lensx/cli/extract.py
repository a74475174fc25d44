"""Commands that run a model over prompts or a corpus."""

from typing import Any

import click

import lensx
from lensx.cli import options
from lensx.cli.printing import print_fields
from lensx.console import log

_into_a_store = options.together(
    click.option("--out", metavar="STORE", help="A folder or URL.  [default: a name under runs/]"),
    options.lens,
    click.option("--top-k", default=10, show_default=True, help="Best tokens to keep of each layer."),
    options.text_column,
    options.chat,
    options.truncate,
    options.limit,
    options.gpus,
    click.option("--compile/--no-compile", default=None, help="Compile the blocks.  [default: in long GPU jobs]"),
    click.option("--unit-rows", type=options.POSITIVE, metavar="N", help="Rows per unit of work: a power of two."),
)


@click.command()
@options.model
@options.files("--prompts", "JSON Lines, JSON, CSV, TSV, Parquet or plain text.")
@click.option(
    "--positions",
    type=click.Choice(["last", "all", "answer", "generated"]),
    default="last",
    show_default=True,
    help="A row per prompt, per token, per answer token, or per generated token.",
)
@click.option("--generate", default=0, metavar="N", help="Also generate N tokens greedily.")
@click.option("--save", multiple=True, metavar="LIST", help="Any of residual,mlp,mean-probability.")
@_into_a_store
@click.option("--dry-run", is_flag=True, help="Check the prompts, and say what the job needs. Loads no weights.")
def extract(dry_run: bool, save: tuple[str, ...], **given: Any) -> None:
    """Read every layer's predictions into a store. The same command resumes."""
    given["save"] = ",".join(save)
    if dry_run:
        del given["gpus"], given["compile"]
        print_fields(lensx.estimate(**given), "table")
    else:
        click.echo(lensx.extract(**given).attrs["store"])


@click.command()
@options.model
@options.files("--source", "Prompts whose states are taken.")
@options.files("--target", "Prompts into which they are put.")
@_into_a_store
def patch(**given: Any) -> None:
    """Patch last-token states from one task into another, at every layer."""
    click.echo(lensx.patch(**given).attrs["store"])
    log.info("See the curves with: lensx analyze patching")


@click.command()
@options.model_name
@options.corpus
@options.text_column
@click.option("--out", required=True, metavar="FILE", help="Where to write the table, as JSON.")
def frequencies(**given: Any) -> None:
    """Count a corpus's tokens, for the frequency buckets."""
    options.refuse_overwriting(given["corpus"], given["out"])
    counts = lensx.frequencies(**given, device="cpu")
    log.info(f"Wrote {given['out']}: {counts.sum():,} tokens, {(counts > 0).sum():,} of them distinct.")


@click.command()
@click.argument("store", required=False)
@options.model
@click.option("--out", required=True, metavar="FILE", help="For `lensx analyze --by wrong-fact --judge FILE`.")
def judge(**given: Any) -> None:
    """Have an instruction-tuned model mark the facts among a store's wrong answers."""
    log.info(f"Wrote {given['out']}: {lensx.judge(**given):,} wrong answers, model-labelled.")


COMMANDS = [extract, patch, frequencies, judge]
