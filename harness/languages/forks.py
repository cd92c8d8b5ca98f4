"""Work in copies of this process, where a crash or a changed global does no harm. They cannot use CUDA."""

import multiprocessing
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

from harness.languages import notes

Value = TypeVar("Value")
_MOST_AT_ONCE = 16  # a compiler takes up to a gigabyte


@dataclass(frozen=True)
class Died:
    status: int  # negative for a signal


def in_forks(functions: Sequence[Callable[[], Value]]) -> list[Value | Died]:
    """What each function returns, with a fork for each and as many at once as there are cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    context = multiprocessing.get_context("fork")
    waiting = list(enumerate(functions))
    running: dict[Any, tuple[int, Any]] = {}
    results: dict[int, Value | Died] = {}
    while waiting or running:
        while waiting and len(running) < min(cores, _MOST_AT_ONCE):
            index, function = waiting.pop(0)
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_answer, args=(function, writer))
            with writer, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                process.start()
            running[reader] = index, process
        for ready in wait(list(running)):
            index, process = running.pop(ready)
            assert isinstance(ready, Connection)
            with ready:
                try:
                    results[index] = ready.recv()
                except EOFError:
                    process.join()
                    results[index] = Died(process.exitcode)
            process.join()
            notes.report()
    return [results[index] for index in range(len(functions))]


def _answer(function: Callable[[], object], writer: Connection) -> None:
    torch.set_num_threads(1)  # OpenMP's threads were not copied, and it would wait for them
    writer.send(function())
    os._exit(0)  # without waiting for threads that the function started
