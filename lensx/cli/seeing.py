"""Commands that show results, or hand them to other tools."""

from typing import Any

import click

import lensx
from lensx.cli import options
from lensx.console import log
from lensx.errors import LensxError


@click.command()
@click.argument("text", required=False)
@click.option("--model", metavar="NAME", help="Runs TEXT through this model.")
@click.option("--lens", help="auto, logit, tuned, a folder, a file or a hub id.  [default: auto]")
@options.chat
@options.placement
@click.option("--store", metavar="STORE", help="Shows a prompt of this store.  [default: the newest under runs/]")
@click.option("--prompt", type=click.IntRange(min=0), metavar="N", help="Which of the store's prompts.  [default: 0]")
@click.option(
    "--color", type=click.Choice(["probability", "rank", "entropy"]), default="probability", show_default=True
)
@options.plot
def trace(
    text: str | None, model: str | None, store: str | None, prompt: int | None, plot: str | None, **given: Any
) -> None:
    """Show every layer's best guess at every token of one prompt."""
    if (text is None) != (model is None) or (model and (store or prompt is not None)):
        raise LensxError('Give either --model NAME "TEXT", or --store STORE --prompt N.')
    grid = lensx.trace(model or store, (prompt or 0) if text is None else text, **{k: v for k, v in given.items() if v})
    click.echo(repr(grid), color=True)  # it has colours only if stdout takes them
    if plot:
        grid.plot(plot)
        log.info(f"Drew {plot}")


@click.command()
@click.argument("stores", nargs=-1, metavar="[STORE]...")
@click.option("--out", default="report.html", show_default=True, metavar="FILE")
@options.frequencies
def report(stores: tuple[str, ...], **given: Any) -> None:
    """Write one HTML page that works offline: provenance, analyses and sampled prompts."""
    log.info(f"Wrote {lensx.report(*stores, **given)}")


@click.command()
@click.argument("store", required=False)
@click.option("--out", required=True, metavar="FILE", help="A Parquet file.")
@click.option("--arrays", metavar="LIST", help="Such as top_id,rank,residual.  [default: all but options and saves]")
def export(store: str | None, out: str, arrays: str | None) -> None:
    """Write arrays, with the prompts' columns and the tokens' text, to Parquet."""
    log.info(f"Wrote {lensx.export(store, out, **{'arrays': arrays} if arrays else {}):,} lines to {out}")


COMMANDS = [trace, report, export]
