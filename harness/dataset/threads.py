"""Hashing and downloading side by side, without making Ctrl-C wait."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 8


def in_threads(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """In order. After a failure no item is begun, and the failure is raised once those in hand are done.

    An interrupt waits for none of them, where a ThreadPoolExecutor would, here and again at exit.
    multiprocessing's ThreadPool needs a semaphore, which a container with a full /dev/shm refuses.
    """
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    failures: list[BaseException] = []

    def serve() -> None:
        while True:
            try:
                place, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[place] = work(item)
            except BaseException as error:
                failures.append(error)
                waiting.clear()

    threads = [threading.Thread(target=serve, daemon=True) for _ in items[:_THREADS]]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                thread.join(0.2)  # a signal that another thread took wakes no one
    finally:
        waiting.clear()
    if failures:
        raise failures[0]
    return [results[place] for place in range(len(items))]
