"""Clocks, a memory gauge, planted data and tables."""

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
    device: torch.device
    scale: float

    def rows(self, full: int, fewest: int = 2000) -> int:
        return max(fewest, round(full * self.scale))


def hardware(device: torch.device) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "not measured"
    return (
        f"CPU: {os.cpu_count()} x {names[0] if names else platform.processor()}. GPU: {gpu}. "
        f"Python {platform.python_version()}, torch {torch.__version__}, NumPy {np.__version__}."
    )


def timed(work: Callable[[], Any], budget: float = 6.0) -> tuple[float, Any]:
    """The least seconds of up to 5 runs, with no new run once `budget` is spent, and the result."""
    best, spent = math.inf, 0.0
    for _ in range(5):
        start = time.perf_counter()
        result = work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        best, spent = min(best, seconds), spent + seconds
        if spent > budget:
            break
    return best, result


def in_turns(works: Sequence[Callable[[], Any]], rounds: int = 5) -> list[float]:
    """The least seconds of each. They take turns, so that a slow spell falls on all of them."""
    seconds = [[timed(work, budget=0)[0] for work in works] for _ in range(rounds)]
    return [min(each) for each in zip(*seconds, strict=True)]


def watched(command: list[object], folder: Path) -> tuple[float, float]:
    """The seconds of a command, and its peak of anonymous memory in GB."""
    with tempfile.TemporaryFile() as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(map(str, command), cwd=folder, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))  # less mapped files
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{command} exited {process.returncode}:\n{log.read().decode()}")
        return time.perf_counter() - start, peak / 1e9


def planted(rows: int, features: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Normal features, and a target that they explain about half of."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, features))
    weight = np.cos(np.arange(features)) * math.sqrt(2 / features)
    return x, x @ weight + 1 + random.standard_normal(rows)


def agree(name: str, found: Any, wanted: Any, tolerance: float) -> None:
    error = np.abs(np.ravel(found) - np.ravel(wanted)).max() / np.abs(wanted).max()
    if not error <= tolerance:
        raise SystemExit(f"The answer of {name} differs by {error:.1e}.")


def print_head(*names: str) -> None:
    print_row(names)
    print("|---" * len(names) + "|")


def print_row(cells: Iterable[object]) -> None:
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)
