"""Times a lensx command in a process of its own."""

import contextlib
import subprocess
import sys
import time

import psutil


def measured(*arguments: object) -> tuple[float, float]:
    """Seconds, and peak megabytes of resident memory."""
    began, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "lensx", *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - began, peak / 1e6
