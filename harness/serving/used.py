"""What `apply` used."""

import itertools
import threading
from collections import Counter

from harness.files.text import counted, one_line


class CallCount:
    """A count that any thread may add to without a lock, which would be a tenth of a dispatch."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.add = itertools.count().__next__
        self._readings = 0

    def read(self) -> int:
        """From one thread at a time. The counter can only be read by advancing it."""
        self._readings += 1
        return self.add() - (self._readings - 1)


class Used:
    """Calls so far: `counts` by the name of the solution that answered, `fallbacks` by why none did."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[bool, str], CallCount] = {}
        self._lock = threading.Lock()

    @property
    def counts(self) -> Counter[str]:
        return self._read(answered=True)

    @property
    def fallbacks(self) -> Counter[str]:
        return self._read(answered=False)

    def __str__(self) -> str:
        lines = [f"{counted(count, 'call')} went to {name}" for name, count in self.counts.most_common()]
        for reason, count in self.fallbacks.most_common():
            lines.append(f"{counted(count, 'call')} went to the function: {reason}")
        return "\n".join(map(one_line, lines)) or "No marked function was called."

    __repr__ = __str__

    def _tally(self, name: str, *, answered: bool) -> CallCount:
        with self._lock:
            return self._tallies.setdefault((answered, name), CallCount(name))

    def _read(self, *, answered: bool) -> Counter[str]:
        with self._lock:
            return +Counter({name: t.read() for (kind, name), t in self._tallies.items() if kind == answered})
