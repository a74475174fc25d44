"""`lensx analyze`."""

import contextlib
import inspect
import math
from typing import Any

import click

import lensx
from lensx.analyses.catalogue import ANALYSES
from lensx.cli import options
from lensx.cli.printing import number, print_grid, print_records
from lensx.console import log, visible
from lensx.errors import LensxError, require

_LIST = "\b\n" + "\n".join(f"{name:<17} {analysis.reading}" for name, analysis in ANALYSES.items())


@click.command(epilog=_LIST)
@click.argument("name", type=click.Choice(list(ANALYSES)), metavar="NAME")
@click.argument("stores", nargs=-1, metavar="[STORE]...")
@options.output_format("table", "csv", "json")
@options.plot
@click.option(
    "--by", metavar="COLUMN", help="Any column, or pos, fact-token, fact-token-forced, wrong-fact, frequency."
)
@options.frequencies
@click.option("--judge", metavar="FILE|COLUMN", help="What marks facts for --by wrong-fact.  [default: fact]")
@click.option("--top", type=click.IntRange(min=0), metavar="N", help="Tokens in top-tokens and mean-probability.")
@click.option("--partial", is_flag=True, help="Read the finished part of a store that is still being built.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this dask.distributed cluster.")
def analyze(
    name: str,
    stores: tuple[str, ...],
    format_: str,
    plot: str | None,
    partial: bool,
    scheduler: str | None,
    **given: Any,
) -> None:
    """Analyse stores, side by side. With none given, the newest under runs/."""
    from lensx.analyses.results import computed

    analysis = getattr(lensx, name.replace("-", "_"))
    given = {option: value for option, value in given.items() if value is not None}
    if unknown := set(given) - set(inspect.signature(analysis).parameters):
        raise LensxError(f"{name} takes no --{unknown.pop()}. Drop it.")
    with require("distributed", "cluster").Client(scheduler) if scheduler else contextlib.nullcontext():
        results = computed([analysis(lensx.open(store, partial=partial), **given) for store in stores or [None]])
    if format_ == "table":
        for result in results:
            _print_wide(result, results)
    else:
        print_records(lensx.table(*results).to_dict("records"), format_)
        for note in dict.fromkeys(note for result in results for note in result.attrs["notes"]):
            log.info(note)
    if plot:
        lensx.plot(*results, out=plot)
        log.info(f"Drew {plot}")


def _print_wide(result: Any, among: list[Any]) -> None:
    """A grid per group, whose cells are a value and half its interval's width."""
    from lensx.analyses.results import title

    spec, by = ANALYSES[result.attrs["analysis"]], result.attrs["by"]
    series = spec.series or by
    for label in result[by].values if by and spec.series else [None]:
        part = result if label is None else result.sel({by: label})
        click.secho(visible(f"{spec.label}: {title(result, among)}" + (f", {by} {label}" if label else "")), bold=True)
        part = (part if series else part.expand_dims(series := "value")).transpose(spec.along, series)
        down, across = ([_label(part, dim, i) for i in range(part.sizes[dim])] for dim in (spec.along, series))
        cells = zip(part[spec.value].values.tolist(), ((part["high"] - part["low"]) / 2).values.tolist())
        rows = [[name, *map(_cell, *row)] for name, row in zip(down, cells)]
        fewest, most = part["n"].values.min(0).tolist(), part["n"].values.max(0).tolist()
        sizes = ["n", *(number(a) + f"-{number(b)}" * (a < b) for a, b in zip(fewest, most))]
        print_grid([spec.along, *across], [*rows, sizes])
        if "transition_layer" in part:
            layer, low, high, n, never = (
                number(part[f"transition_{x}"].item()) for x in ("layer", "low", "high", "n", "never")
            )
            click.echo(f"Mean transition layer: {layer} ({low} to {high}) in {n} rows; {never} never get there.")
        click.echo()
    click.echo("\n".join(map(visible, ["± is half of a 95% interval over prompts.", *result.attrs["notes"]])))


def _cell(value: float, half: float) -> str:
    if math.isnan(half):
        return number(value)
    return f"{number(value)} ±{number(half) if 0 < value < 0.001 or half >= 0.001 else f'{half:.3f}'}"


def _label(result: Any, dim: str, index: int) -> str:
    if "token" in result.coords and result["token"].dims == (dim,):
        return f"“{result['token'].values[index]}”"
    return str(result[dim].values[index]) if dim in result.coords else dim


COMMANDS = [analyze]
