"""Our own records, as plain data."""

MOST_ENTRANTS = 5  # in one job; each has a process, and all are alive at once
UNDER_TOOL = "HARNESS_UNDER_TOOL"  # set for a candidate whose every launch must be the solution's own
