"""What the sections share: timing, measuring memory, making data and printing Markdown tables."""

import math
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch


@dataclass(frozen=True)
class Setting:
    """The options of the benchmark, and the clocks that follow them.

    Attributes:
        device: Where lit-linreg computes.
        scale: The factor by which each section multiplies its numbers of rows.
        once: Whether to time everything only once, in place of taking the best of several runs.
    """

    device: torch.device
    scale: float
    once: bool = False

    def rows(self, full: int, fewest: int = 2000) -> int:
        """Return `full` multiplied by the scale, but at least `fewest`."""
        return max(fewest, round(full * self.scale))

    def runs(self, usual: int) -> range:
        """Return the runs of one measurement: `usual` of them, or just one."""
        return range(1 if self.once else usual)

    def timed(self, work: Callable[[], Any], budget: float = 6.0) -> tuple[float, Any]:
        """Return the seconds of the quickest of up to five calls of `work`, and its last result.

        No further call starts once the calls have taken `budget` seconds together.
        """
        times = []
        for _ in self.runs(5):
            start = time.perf_counter()
            result = work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
            if sum(times) > budget:
                break
        return min(times), result

    def timed_in_turns(self, works: Sequence[Callable[[], Any]], rounds: int = 5) -> list[float]:
        """Return the seconds of the quickest call of each function in `works`.

        The functions take turns, so that a slow spell of the machine affects all of them.
        """
        seconds = [[self.timed(work, budget=0)[0] for work in works] for _ in self.runs(rounds)]
        return [min(each) for each in zip(*seconds, strict=True)]


def hardware(device: torch.device) -> str:
    """Return a line that names the CPU, the GPU and the versions of Python, torch and NumPy."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "not measured"
    return (
        f"CPU: {os.cpu_count()} x {names[0] if names else platform.processor()}. GPU: {gpu}. "
        f"Python {platform.python_version()}, torch {torch.__version__}, NumPy {np.__version__}."
    )


def time_and_memory(command: list[object], folder: Path) -> tuple[float, float]:
    """Run a command in `folder`, and return its seconds and its peak memory in GB.

    Memory-mapped files are not counted, because the system can drop their pages at any time.
    """
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        peak = 0
        process = psutil.Popen(map(str, command), cwd=folder, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                mapped_files = getattr(memory, "shared", 0)
                peak = max(peak, memory.rss - mapped_files)
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{command} exited {process.returncode}:\n{log.read().decode()}")
        return time.perf_counter() - start, peak / 1e9


def planted(rows: int, features: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return standard normal features, and a target of whose variance they explain about half."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, features))
    weight = np.cos(np.arange(features)) * math.sqrt(2 / features)
    return x, x @ weight + 1 + random.standard_normal(rows)


def check_agreement(name: str, found: Any, wanted: Any, tolerance: float) -> None:
    """Stop the benchmark if `found` differs from `wanted`, relative to its largest value."""
    error = np.abs(np.ravel(found) - np.ravel(wanted)).max() / np.abs(wanted).max()
    if not error <= tolerance:
        raise SystemExit(f"The answer of {name} differs by {error:.1e}.")


def print_head(*names: str) -> None:
    """Print the header of a Markdown table."""
    print_row(names)
    print("|---" * len(names) + "|")


def print_row(cells: Iterable[object]) -> None:
    """Print one row of a Markdown table, with floats rounded to three digits."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)
