"""Progress bars, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


@contextmanager
def show_progress(description: str, total: int, *, show: bool) -> Iterator[Callable[..., None]]:
    """Yield a function that advances the bar, by 1 unless given a count."""
    columns = TextColumn("{task.description:<34}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), disable=not show, refresh_per_second=2) as progress:
        bar = progress.add_task(description, total=total)
        yield lambda count=1: progress.advance(bar, count)
        progress.update(bar, completed=total)
