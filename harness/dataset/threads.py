"""Hashing and downloading side by side, without making Ctrl-C wait."""

from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_threads(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """In order. Leaving waits for no work in hand, where a ThreadPoolExecutor would, here and at exit."""
    with ThreadPool(8) as pool:
        return list(pool.imap(work, items))
