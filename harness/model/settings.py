"""The settings in force for one workload."""

import hashlib
from typing import Literal

from pydantic import BaseModel, ConfigDict

# Stored digests cover these at any value. Never add to them: every stored result would be orphaned.
_ALWAYS_IN_DIGEST = frozenset(
    {
        "atol",
        "rtol",
        "matched_ratio",
        "error_limit",
        "trials",
        "warmup",
        "iterations",
        "seed",
        "judge",
        "normalize_keys",
    }
)


class Record(BaseModel):
    """Base of our own records. JSON stays strict: non-finite numbers are "NaN" and "Infinity"."""

    model_config = ConfigDict(ser_json_inf_nan="strings")


class Settings(Record):
    """The defaults are the official judge's; `harness.contest.rules` applies each track's own."""

    atol: float = 0.01
    rtol: float = 0.01
    matched_ratio: float = 1.0
    error_limit: float = 0.02  # relative L2 error allowed per token and per state
    trials: int = 3
    warmup: int = 10
    iterations: int = 50
    timeout_s: float = 300.0
    seed: int = 0
    judge: Literal["strict", "official"] = "strict"
    normalize_keys: bool = False

    @property
    def digest(self) -> str:
        """Covers whatever can change a finished verdict or a time.

        A setting added later counts only away from its default, which must be how things were before it.
        """
        covered = {*_ALWAYS_IN_DIGEST, *self.model_dump(exclude_defaults=True)} - {"timeout_s"}
        return hashlib.sha256(self.model_dump_json(include=covered).encode()).hexdigest()
