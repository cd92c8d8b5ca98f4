"""Everything one prefill call needs, in the form that both kernel paths take."""

from typing import NamedTuple

from torch import Tensor

# Tokens advanced by one step of the scan.
CHUNK = 32

# A token that keeps less than e^-30 of the state keeps nothing that fp32 can see. Without this floor its
# log would swamp the other gates of its chunk in their running sum.
LOG_DECAY_FLOOR = -30.0


class Prefill(NamedTuple):
    """T packed tokens of N sequences. Any strides; K and V are powers of two from 16 up.

    Offsets are clamped to [0, T]. A read slot outside its pool starts from a zero state, and a write slot
    outside its pool writes nothing. `source` may be `target`.
    """

    q: Tensor  # [T, HK, K] bf16, fp16 or fp32, as are k, v and out
    k: Tensor  # [T, HK, K]
    v: Tensor  # [T, HV, V]
    out: Tensor  # [T, HV, V]
    cu_seqlens: Tensor  # [N + 1] int32 or int64
    scale: float
    g: Tensor | None = None  # [T, HV]: raw if A_log is given, else the decay or its log; None: no decay
    beta: Tensor | None = None  # [T, HV]; None: one
    A_log: Tensor | None = None  # [HV]
    dt_bias: Tensor | None = None  # [HV]
    source: Tensor | None = None  # [slots, HV, V, K]; None: start from zero
    target: Tensor | None = None  # [slots, HV, V, K]; None: keep no state
    read_slots: Tensor | None = None  # [N]; None: the sequence's own row
    write_slots: Tensor | None = None  # [N]; None: the sequence's own row
    g_is_log: bool = False
    beta_is_logit: bool = False
    normalise: bool = False  # L2-normalise q and k
    zero_empty: bool = False  # An empty sequence ends with a zero state, not with the one it started from.
