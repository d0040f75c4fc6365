"""A progress bar on stderr."""

import contextlib
import math
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def progress_bar(label: str, total: float) -> Iterator[Callable[[], None]]:
    """Gives a function to call for each finished request. Draws nothing unless stderr is a terminal."""
    console = Console(stderr=True)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=2,  # drawing holds the GIL, and so delays the clients' timestamps
    ) as progress:
        task = progress.add_task(label, total=None if math.isinf(total) else total)
        yield lambda: progress.advance(task)
