"""Two revisions of a dataset: what differs, and the lock file that stands for one."""
