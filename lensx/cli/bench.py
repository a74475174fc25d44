"""`lensx bench`."""

import json
from typing import Any

import click

import lensx
from lensx.cli.printing import number, print_grid
from lensx.console import human_bytes

_COLUMNS = {
    "times_best_peer": ("vs best peer", "{:.2f}x".format),
    "share_of_limit": ("of limit", "{:.0%}".format),
    "peak_bytes": ("peak memory", human_bytes),
    "startup_seconds": ("start-up", "{:.1f} s".format),
    "same_top_10": ("same top 10", "{:.1%}".format),
    "logprob_error": ("worst error", "{:.0e}".format),
}


@click.command()
@click.option("--shape", "shapes", multiple=True, help="llama3-8b, pythia-6.9b, gpt2-xl, gpt2 or smollm2-135m.")
@click.option(
    "--case", "cases", multiple=True, help="readout, last, all, few-shot, save, long, generate, patch, accuracy."
)
@click.option("--prompts", metavar="FILE", help="Any prompt file.  [default: made-up text]")
@click.option("--questions", metavar="FILE", help="Few-shot prompts with options.  [default: made-up ones]")
@click.option("--tokenizer", metavar="NAME", help="A model's tokenizer.  [default: one trained on the prompts]")
@click.option("--device", help="cpu, cuda or cuda:N.")
@click.option("--seconds", default=5.0, show_default=True, help="About how long to time each tool on each case.")
@click.option("--json", "json_", metavar="FILE", help="Also write the figures as JSON.")
def bench(json_: str | None, **given: Any) -> None:
    """Time lensx beside its peers, on real shapes with random weights."""
    from lensx.paths import replacing

    report = lensx.benchmark(**given)
    click.echo(", ".join([report["machine"]["device"], *map(" ".join, list(report["machine"].items())[1:])]))
    print_grid(
        ["shape", "case", "tool", "rate", *(heading for heading, _ in _COLUMNS.values())],
        (
            [row["shape"], row["case"], row["tool"], f"{number(row['rate'])} {row['unit']}" if "rate" in row else ""]
            + [show(row[name]) if name in row else "" for name, (_, show) in _COLUMNS.items()]  # type: ignore[operator]
            for row in report["rows"]
        ),
    )
    if json_:
        with replacing(json_) as file:
            file.write_text(json.dumps(report, indent=1))


COMMANDS = [bench]
