"""`lensx detector`: trains, adapts and evaluates detectors of wrong facts."""

from typing import Any

import click

import lensx
from lensx.cli import options
from lensx.cli.printing import number, print_grid, print_records
from lensx.console import log, visible

_STUDIES = {
    "methods": "Accuracy, AUROC and calibration, beside the baselines.",
    "calibration": "How often each probability comes true.",
    "attribution": "Integrated Gradients, by layer.",
    "states": "Mean inner states of right and wrong answers, by layer.",
    "relations": "Trains without each relation, and tests on it.",
    "features": "Trains the paper's network with its features added one by one.",
    "top-k": "The same, with fewer best tokens.",
    "support": "The same, with support sets of 50 to 250 rows.",
    "layers": "The same, with plain layers for each ResNet and for the GRU.",
    "ablations": "All of the last four.",
}
_FIGURES = {"accuracy": "accuracy", "auroc": "AUROC", "calibration_error": "calibration error"}

_detector = click.argument("detector", metavar="DIR")
_stores = click.argument("stores", nargs=-1, metavar="[STORE]...")
_out = click.option("--out", required=True, metavar="DIR", help="A new folder.")
_rows = click.option("--rows", type=options.POSITIVE, metavar="N", help="Train on at most N rows.")
_epochs = click.option("--epochs", type=options.POSITIVE, metavar="N", help="Of the paper's network.  [default: 30]")
_device = click.option("--device", help="cpu, cuda or cuda:N.  [default: cuda if there is one]")


@click.group("detector")
def group() -> None:
    """Train and evaluate detectors of wrong facts."""


@group.command()
@_stores
@_out
@click.option("--method", type=click.Choice(["probe", "factoscope"]), default="probe", show_default=True)
@_rows
@_epochs
@click.option("--support", type=options.POSITIVE, metavar="N", help="Rows of its support set.  [default: 100]")
@options.seed
@_device
def train(**given: Any) -> None:
    """Learn from stores whether the model's first word is right."""
    lensx.train_detector(**given)
    click.echo(given["out"])


@group.command()
@_detector
@_stores
@_out
@click.option("--support", default=100, show_default=True, type=options.POSITIVE, help="Rows to take.")
@_device
def adapt(**given: Any) -> None:
    """Adapt a detector to a new domain with a few of its rows, and no retraining."""
    lensx.adapt_detector(**given)
    click.echo(given["out"])


@group.command("eval", epilog="\b\n" + "\n".join(f"{name:<12} {meaning}" for name, meaning in _STUDIES.items()))
@_detector
@_stores
@click.option("--study", type=click.Choice(list(_STUDIES)), default="methods", metavar="NAME", help="See below.")
@click.option("--beside", multiple=True, metavar="DIR", help="Another detector to measure; may be repeated.")
@click.option("--baselines/--no-baselines", default=True, help="They need the model and the training stores.")
@click.option(
    "--hold-out", multiple=True, metavar="RELATION", help="Train without it, and test on it; may be repeated."
)
@_rows
@_epochs
@options.detectors_model
@_device
@options.output_format("table", "csv", "json")
@options.plot
def evaluate(format_: str, plot: str | None, **given: Any) -> None:
    """Measure a detector on facts that it has not met."""
    table = lensx.evaluate_detector(**given)
    if format_ == "table" and "auroc" in table:
        _print_comparison(table)
    else:
        print_records(table.to_dict("records"), format_)
    if plot:
        lensx.plot_detector(table, plot)
        log.info(f"Drew {plot}")


def _print_comparison(table: Any) -> None:
    """Of single relations, only the first method's lines, unless there are no others."""
    overall = table["relation"] == "all"
    detailed = (table["method"] == table["method"].iloc[0]) & (table["relation"].nunique() > 2)
    shown = table[overall | detailed | (not overall.any())]
    keys = [name for name in ("study", "relation", "method") if name in table]
    for mix, part in shown.sort_values("relation", key=lambda x: x != "all", kind="stable").groupby(
        "against", sort=False
    ):
        heading = "Among answers as they come" if mix == "natural" else f"Against {mix}, balanced"
        click.secho(visible(f"{heading}: {table['model'].iloc[0]}, {table['lens'].iloc[0]} lens"), bold=True)
        lines = [
            [
                *map(line.get, keys),
                *(_interval(line, name) for name in _FIGURES),
                *map(number, (line["n"], line["right"])),
            ]
            for line in part.to_dict("records")
        ]
        print_grid([*keys, *_FIGURES.values(), "n", "right"], lines)
        click.echo()
    click.echo("In brackets are 95% intervals over facts. --format csv has every method on every relation.")


def _interval(line: dict[str, Any], name: str) -> str:
    value, low, high = (f"{line[key]:.3f}".replace("nan", "-") for key in (name, f"{name}_low", f"{name}_high"))
    return value if low == "-" else f"{value} ({low}-{high})"


COMMANDS = [group]
