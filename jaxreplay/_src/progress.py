"""A progress bar for work that turns out to be long."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(
    pieces: Iterable[T], doing: str, each: int, unit: str, total: int | None = None
) -> Iterable[T]:
    """`pieces`, each of which stands for so many `unit`s."""
    return tqdm(pieces, doing, total, unit=f" {unit}", unit_scale=each, delay=2, leave=False)
