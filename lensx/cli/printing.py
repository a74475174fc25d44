"""Results on stdout, as aligned text, CSV or JSON. Users' text stays text in each."""

import csv
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from lensx.console import human_bytes, visible


def print_grid(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich.cells import cell_len

    lines = [[visible(str(cell)) for cell in line] for line in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines)]
    for number, line in enumerate(lines):
        text = "  ".join(" " * (width - cell_len(cell)) + cell for cell, width in zip(line, widths))
        click.secho(text, bold=number == 0)


def print_records(records: Sequence[Mapping[str, Any]], format_: str) -> None:
    records = [{k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in r.items()} for r in records]
    names = list(dict.fromkeys(name for record in records for name in record))
    if format_ == "json":
        click.echo("[\n" + ",\n".join(map(json.dumps, records)) + "\n]")
    elif format_ == "csv":
        lines: list[list[Any]] = [names, *([record.get(name) for name in names] for record in records)]
        csv.writer(sys.stdout, lineterminator="\n").writerows([_inert(cell) for cell in line] for line in lines)
    else:
        print_grid(names, ([number(record.get(name)) for name in names] for record in records))


def print_fields(fields: Mapping[str, Any], format_: str) -> None:
    if format_ == "json":
        click.echo(json.dumps(fields, indent=2))
        return
    shown = {
        name.removesuffix("_bytes").replace("_", " "): (name, v) for name, v in fields.items() if v not in (None, [])
    }
    for label, (name, value) in shown.items():
        if isinstance(value, Mapping | list):
            value = ", ".join(value if name != "versions" else map(" ".join, value.items()))  # type: ignore[union-attr]
        text = human_bytes(value) if name.endswith("_bytes") else number(value)
        click.echo(f"{label:<{max(map(len, shown))}}  {visible(text)}")


def number(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if isinstance(value, int) or (isinstance(value, float) and abs(value) >= 100):
        return f"{value:,.0f}"
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 0.001 else f"{value:.{3 if abs(value) < 10 else 2}f}"
    return str(value)


def _inert(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    formula = re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"-?\d+(\.\d+)?", cell)
    return "'" * bool(formula) + visible(cell)
