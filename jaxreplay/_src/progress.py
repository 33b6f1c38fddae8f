"""Shows the progress of work that turns out to be long."""

import io
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
_DELAY = 2  # seconds


def progress(
    pieces: Iterable[T], doing: str, each: int, unit: str, total: int | None = None
) -> Iterable[T]:
    """`pieces`, each of which stands for so many `unit`s."""
    # A notebook's stream is no terminal either, but it is not a file, and it can redraw a line.
    if isinstance(sys.stderr, io.TextIOWrapper) and not sys.stderr.isatty():
        total = len(pieces) if total is None and isinstance(pieces, Sized) else total
        return _logged(pieces, doing, each, unit, total)
    return tqdm(pieces, doing, total, unit=f" {unit}", unit_scale=each, delay=_DELAY, leave=False)


def _logged(
    pieces: Iterable[T], doing: str, each: int, unit: str, total: int | None
) -> Iterator[T]:
    """Print a line whenever the time taken has doubled."""
    start, due = time.monotonic(), float(_DELAY)
    for done, piece in enumerate(pieces, 1):
        yield piece
        if (elapsed := time.monotonic() - start) >= due:
            line = tqdm.format_meter(
                done, total, elapsed, ncols=0, prefix=doing, unit=f" {unit}", unit_scale=each
            )
            print(line, file=sys.stderr, flush=True)
            due = 2 * elapsed
