"""The progress bar."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


class ProgressBar:
    """Does nothing without a display."""

    def __init__(self, display: Progress | None = None) -> None:
        self.display = display

    def start(self, description: str, total: int) -> None:
        if self.display is not None:
            self.display.reset(self.display.task_ids[0], description=description, total=total)

    def advance(self, amount: int) -> None:
        if self.display is not None:
            self.display.advance(self.display.task_ids[0], amount)


@contextmanager
def show_progress(is_enabled: bool | None) -> Iterator[ProgressBar]:
    """A bar on standard error. None enables it if that is a terminal."""
    if not (sys.stderr.isatty() if is_enabled is None else is_enabled):
        yield ProgressBar()
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=not is_enabled) as display:
        display.add_task("Sampling")
        yield ProgressBar(display)
