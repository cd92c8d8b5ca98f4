"""Everything one prefill call needs, in the form that both kernel paths take."""

from typing import NamedTuple

from torch import Tensor

# Tokens advanced by one step of the scan.
CHUNK = 32

# A token that keeps less than e^-30 of the state keeps nothing that fp32 can see. Without this floor its
# log would swamp the other gates of its chunk in their running sum.
LOG_DECAY_FLOOR = -30.0


class Checkpoints(NamedTuple):
    """Where to keep a sequence's state after each token whose position, from 1, is a multiple of `every`.

    The j-th such state of sequence n in this call has entry starts[n] + j. It goes to row slots[entry] of
    `states`, or to row `entry` without `slots`. An entry or row outside its tensor writes nothing.
    """

    states: Tensor  # [rows, H, V, K] bf16, fp16 or fp32; may be the job's `target`
    every: int  # a multiple of 64
    starts: Tensor  # [>= N] int32 or int64, as are the next two
    slots: Tensor | None = None  # [entries]
    prefix_lens: Tensor | None = None  # [N]: tokens before this call, any number; None: zero


class Prefill(NamedTuple):
    """T packed tokens of N sequences. Any strides; K and V are multiples of 16 up to 256.

    There are H = max(HQ, HV) heads of state, and head h reads the q, k and v heads that its group shares.
    Offsets are clamped to [0, T]. A read slot outside its pool starts from a zero state, and a write slot
    outside its pool writes nothing. `source` may be `target`.
    """

    q: Tensor  # [T, HQ, K] bf16, fp16 or fp32, as are k and v; HQ = HK, or else HK = HV
    k: Tensor  # [T, HK, K]
    v: Tensor  # [T, HV, V]
    out: Tensor  # [T, H, V], as q or fp32
    cu_seqlens: Tensor  # [N + 1] int32 or int64
    scale: float
    g: Tensor | None = None  # [T, H]: raw if A_log is given, else the decay or its log; None: no decay
    beta: Tensor | None = None  # [T, H]; None: one
    A_log: Tensor | None = None  # [H]
    dt_bias: Tensor | None = None  # [H]
    source: Tensor | None = None  # [slots, H, V, K]; None: start from zero
    target: Tensor | None = None  # [slots, H, V, K]; None: keep no state
    read_slots: Tensor | None = None  # [N]; None: the sequence's own row
    write_slots: Tensor | None = None  # [N]; None: the sequence's own row
    g_is_log: bool = False
    beta_is_logit: bool = False
    normalise: bool = False  # L2-normalise q and k
    zero_empty: bool = False  # An empty sequence ends with a zero state, not with the one it started from.
    checkpoints: Checkpoints | None = None
