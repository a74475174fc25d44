"""Notices and progress, on stderr. `logging.getLogger("lensx").setLevel("WARNING")` silences both."""

import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Callable, Iterator

LOG_EVERY_SECONDS = 10


def visible(text: str) -> str:
    """Text in which no character can move a cursor, or hide: those appear as Python escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up late, as a progress bar replaces it while it shows.
        print(visible(record.getMessage()), file=sys.stderr, flush=True)


log = logging.getLogger("lensx")
log.addHandler(_Stderr())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """For a job that is only a step of another."""
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(level)


def human_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


@contextlib.contextmanager
def progress(total: int, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the amount done so far: a bar on a terminal, else plain lines."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    began = logged = time.monotonic()

    def status(now: int) -> str:
        text = f"{now:,} of {total:,} {unit}"
        if now <= done:
            return text
        rate = (now - done) / (time.monotonic() - began)
        left = datetime.timedelta(seconds=round((total - now) / rate))
        return f"{text}, {rate:,.{int(rate < 100)}f} {unit}/s, {left} left"

    def log_now_and_then(now: int) -> None:
        nonlocal logged
        if time.monotonic() - logged >= LOG_EVERY_SECONDS:
            logged = time.monotonic()
            log.info(status(now))

    console = Console(stderr=True)
    if not (console.is_terminal and log.isEnabledFor(logging.INFO)):
        yield log_now_and_then
        return
    with Progress(BarColumn(), TextColumn("{task.description}"), console=console, transient=True) as bar:
        task = bar.add_task(status(done), total=total, completed=done)
        yield lambda now: bar.update(task, completed=now, description=status(now))
