"""Progress bars for long work.

Any code may open a bar, but bars are drawn only inside `shown`, which the command line enters.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

T = TypeVar("T")
_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def shown(enabled: bool) -> Iterator[None]:
    """Draw the bars that are opened inside the block, if `enabled` and stderr is a terminal."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    display = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    token = _display.set(display if enabled and console.is_terminal else None)
    try:
        yield
    finally:
        _display.reset(token)
        if display.live.is_started:
            display.stop()


class Bar:
    """A progress bar that is displayed until `close`. Outside `shown`, it does nothing."""

    def __init__(self, text: str, total: int | None) -> None:
        self._display = _display.get()
        if self._display is not None:
            self._task = self._display.add_task(text, total=total)
            self._display.start()

    def update(self, done: int, text: str | None = None) -> None:
        """Set how much of the total is done, and change the bar's text if `text` is given."""
        if self._display is not None:
            self._display.update(self._task, completed=done, description=text)

    def close(self) -> None:
        """Remove the bar from the display. Closing it again does nothing."""
        if self._display is not None:
            self._display.remove_task(self._task)
            if not self._display.tasks:
                self._display.stop()
            self._display = None


def track(items: Iterable[T], text: str, rows: int | None, size: Callable[[T], int]) -> Iterator[T]:
    """Yield `items` while a bar shows progress, counting `size(item)` rows for each item.

    `rows` is the total. If it is not known, the bar's text shows the rows so far instead.
    """
    bar = Bar(text, total=rows)
    done = 0
    try:
        for item in items:
            yield item
            done += size(item)
            bar.update(done, None if rows else f"{text} ({done:,} rows)")
    finally:
        bar.close()
