"""Our own records, as plain data."""

MOST_ENTRANTS = 5  # in one job; each has a process, and all are alive at once
