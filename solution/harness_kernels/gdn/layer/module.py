"""A whole Gated DeltaNet layer for inference, on a pool of per-request caches."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...common.checks import INDICES, check_runnable, expect
from ...common.ops import mutating_op
from ..decode.recurrent import advance
from ..limits import STATES, check_heads, check_slots
from ..prefill import dispatch
from ..prefill.job import Prefill
from .convolution import convolve
from .norm import gated_norm
from .rollback import restore
from .weights import convert


class LayerCache(NamedTuple):
    """What a layer remembers, by pool slot; or, as snapshots, by [batch row, token]."""

    state: Tensor  # [..., HV, V, K]
    history: Tensor  # [..., conv_width - 1, channels]: the convolution's latest inputs, oldest first


class GatedDeltaNet(nn.Module):
    """Projection, causal convolution, q/k norm, gated delta rule, gated RMS norm and output projection.

    One matrix, `in_proj`, gives all q, all k, all v, z, a and b, in that order. `gate` is the function of z
    that scales the normed output: "silu", as in Qwen3-Next, or "sigmoid". `head_size` is that of q and k, and
    of v unless `value_size` is given. `allow_neg_eigval` doubles beta, as in OLMo Hybrid. There is no
    backward pass.
    """

    def __init__(
        self,
        hidden_size: int,
        key_heads: int,
        value_heads: int,
        head_size: int = 128,
        *,
        value_size: int | None = None,
        conv_width: int = 4,
        gate: str = "silu",
        eps: float = 1e-6,
        allow_neg_eigval: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        value_size = head_size if value_size is None else value_size
        check_heads(key_heads, value_heads, head_size, value_size)
        if gate not in ("silu", "sigmoid"):
            raise ValueError(f'gate is {gate!r}; it must be "silu" or "sigmoid"')
        if conv_width < 2:
            raise ValueError(f"conv_width is {conv_width}; it must be at least 2")
        self.key_heads, self.value_heads, self.head_size = key_heads, value_heads, head_size
        self.gate, self.eps, self.allow_neg_eigval = gate, eps, allow_neg_eigval
        values = value_heads * value_size
        channels = 2 * key_heads * head_size + values
        where: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(hidden_size, channels + values + 2 * value_heads, bias=False, **where)
        self.conv_weight = nn.Parameter(torch.randn(conv_width, channels, **where) * conv_width**-0.5)
        self.A_log = nn.Parameter(torch.zeros(value_heads, device=device))
        self.dt_bias = nn.Parameter(torch.zeros(value_heads, device=device))
        self.norm_weight = nn.Parameter(torch.ones(value_size, **where))
        self.out_proj = nn.Linear(values, hidden_size, bias=False, **where)
        self.requires_grad_(False)

    @property
    def value_size(self) -> int:
        return self.norm_weight.shape[0]

    @classmethod
    def from_transformers(cls, module: Any) -> "GatedDeltaNet":
        """A copy of transformers' Qwen3-Next, Qwen3.5 or OLMo Hybrid layer, with its device and dtype."""
        if module.activation not in ("silu", "swish"):
            raise NotImplementedError('the layer needs hidden_act="silu"')
        norm = module.o_norm if hasattr(module, "o_norm") else module.norm
        weight = module.conv1d.weight
        layer = cls(
            module.hidden_size, module.num_k_heads, module.num_v_heads, module.head_k_dim,
            value_size=module.head_v_dim, conv_width=module.conv_kernel_size,
            gate=getattr(norm, "activation", "silu").replace("swish", "silu"), eps=norm.variance_epsilon,
            allow_neg_eigval=getattr(module, "allow_neg_eigval", False),
            device=weight.device, dtype=weight.dtype,
        )  # fmt: skip
        layer.load_transformers_weights(module.state_dict())
        return layer

    def load_transformers_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load the `state_dict()` of one such layer."""
        heads = (self.key_heads, self.value_heads, self.head_size, self.value_size)
        self.load_state_dict(convert(weights, self.in_proj.in_features, *heads, len(self.conv_weight)))

    def new_cache(self, slots: int, state_dtype: torch.dtype = torch.float32) -> LayerCache:
        """A pool of `slots` empty caches."""
        return self._zeros((slots,), state_dtype)

    def new_snapshots(self, batch: int, tokens: int, state_dtype: torch.dtype = torch.float32) -> LayerCache:
        """Room for the cache after each token of a call of up to this size."""
        return self._zeros((batch, tokens), state_dtype)

    @torch.no_grad()
    def forward(
        self,
        x: Tensor,
        cache: LayerCache,
        slots: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        write_slots: Tensor | None = None,
        snapshots: LayerCache | None = None,
        check_indices: bool = False,
    ) -> Tensor:
        """Continue request i from cache slot `slots[i]`, and leave its cache in `write_slots[i]`.

        Prefill: x is [total, hidden], packed by `cu_seqlens`; a negative slot starts from an empty cache.
        Decode: x is [B, T, hidden], run token by token; a negative slot is padding, and `snapshots` receive
        the cache after each token. `write_slots` default to `slots`; a negative one keeps nothing.
        """
        device, dtype, hidden_size = self.conv_weight.device, self.conv_weight.dtype, self.in_proj.in_features
        if cu_seqlens is None:
            expect("x (without cu_seqlens)", x, ("B", "T", hidden_size), (dtype,), device)
            expect("slots", slots, (x.shape[0],), INDICES, device)
            if x.shape[1] < 1:
                raise ValueError("x has no tokens; every request needs at least one")
        else:
            expect("x (with cu_seqlens)", x, ("total", hidden_size), (dtype,), device)
            expect("slots", slots, ("N",), INDICES, device)
            expect("cu_seqlens", cu_seqlens, (slots.shape[0] + 1,), INDICES, device)
        if write_slots is not None:
            expect("write_slots", write_slots, slots.shape, INDICES, device)
        self._check_cache("cache", cache, ("P",))
        if snapshots is not None:
            if cu_seqlens is not None:
                raise ValueError("snapshots are for decode: pass x as [B, T, hidden], without cu_seqlens")
            self._check_cache("snapshots", snapshots, (">=B", ">=T"))
            if snapshots.state.shape[0] < x.shape[0] or snapshots.state.shape[1] < x.shape[1]:
                raise ValueError(
                    f"the snapshots are too small; use new_snapshots({x.shape[0]}, {x.shape[1]})"
                )

        projected = self.in_proj(x.flatten(0, -2))
        mixed = projected.new_empty(projected.shape[0], self.value_heads, self.value_size)
        _mix(
            projected, self.conv_weight, self.A_log, self.dt_bias, self.norm_weight, mixed,
            cache.state, cache.history,
            None if snapshots is None else snapshots.state, None if snapshots is None else snapshots.history,
            cu_seqlens, slots, write_slots, self.key_heads, self.eps, self.gate == "silu",
            self.allow_neg_eigval, check_indices,
        )  # fmt: skip
        return self.out_proj(mixed.flatten(1)).view(x.shape)

    def rollback(self, cache: LayerCache, slots: Tensor, snapshots: LayerCache, accepted: Tensor) -> None:
        """Set slot `slots[i]` to what it was after the first `accepted[i]` tokens of snapshot row i.

        A row whose slot is outside the pool, or whose count is not from 1 to the snapshots' length, changes
        nothing. So to be free to reject every token, decode with `write_slots` of -1.
        """
        device = self.conv_weight.device
        self._check_cache("cache", cache, ("P",))
        self._check_cache("snapshots", snapshots, (">=B", ">=T"))
        expect("slots", slots, ("B",), INDICES, device)
        expect("accepted", accepted, slots.shape, INDICES, device)
        if slots.shape[0] > snapshots.state.shape[0]:
            raise ValueError(f"slots has {slots.shape[0]} rows, and the snapshots {snapshots.state.shape[0]}")
        restore(cache.state, snapshots.state, slots, accepted)
        restore(cache.history, snapshots.history, slots, accepted)

    def _shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        conv_width, channels = self.conv_weight.shape
        return (self.value_heads, self.value_size, self.head_size), (conv_width - 1, channels)

    def _zeros(self, leading: tuple[int, ...], state_dtype: torch.dtype) -> LayerCache:
        if state_dtype not in STATES:
            raise TypeError(f"state_dtype is {state_dtype}; it must be torch.float32 or torch.bfloat16")
        state, history = (leading + shape for shape in self._shapes())
        return LayerCache(
            self.conv_weight.new_zeros(state, dtype=state_dtype), self.conv_weight.new_zeros(history)
        )

    def _check_cache(self, name: str, cache: LayerCache, leading: tuple[str, ...]) -> None:
        state, history = self._shapes()
        device, dtype = self.conv_weight.device, self.conv_weight.dtype
        expect(f"{name}.state", cache.state, leading + state, STATES, device, written=True)
        sizes = tuple(cache.state.shape[: len(leading)])
        expect(f"{name}.history", cache.history, sizes + history, (dtype,), device, written=True)


@mutating_op("mix", mutates=("out", "state", "history", "state_snapshots", "history_snapshots"))
def _mix(
    projected: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    out: Tensor,
    state: Tensor,
    history: Tensor,
    state_snapshots: Tensor | None,
    history_snapshots: Tensor | None,
    cu_seqlens: Tensor | None,
    reads: Tensor,
    writes: Tensor | None,
    key_heads: int,
    eps: float,
    silu: bool,
    double_beta: bool,
    check_indices: bool,
) -> None:
    """Everything between the two projections: [total, columns of in_proj] -> out [total, HV, V]."""
    check_runnable(projected.device)
    writes = reads if writes is None else writes
    if check_indices:
        check_slots(len(state), reads, writes, padding=cu_seqlens is None)
    if len(reads) == 0:
        return
    _, heads, value_size, key_size = state.shape
    _, z, a, b = projected.split([conv_weight.shape[1], heads * value_size, heads, heads], dim=1)
    convolved = convolve(
        projected, conv_weight, history, history_snapshots, cu_seqlens, reads, writes, key_size, 2 * key_heads
    )
    q, k, v = convolved.split([key_heads * key_size, key_heads * key_size, heads * value_size], dim=1)
    q, k, v = q.unflatten(1, (-1, key_size)), k.unflatten(1, (-1, key_size)), v.unflatten(1, (-1, value_size))
    scale = key_size**-0.5
    # Before its norm, a large state's output can pass fp16's range.
    y = torch.empty_like(out, dtype=torch.float32) if out.dtype == torch.float16 else out
    if cu_seqlens is None:
        q, k, v, a, b, rows = (tensor.unflatten(0, (len(reads), -1)) for tensor in (q, k, v, a, b, y))
        pool = (state, state, reads, writes, state_snapshots)
        advance(q, k, v, A_log, a, dt_bias, b, scale, rows, *pool, most_beta=2.0 if double_beta else 1.0)
    else:
        beta = 2 * b.float().sigmoid() if double_beta else b
        gates_and_pool = (a, beta, A_log, dt_bias, state, state, reads, writes)
        dispatch.launch(
            Prefill(q, k, v, y, cu_seqlens, scale, *gates_and_pool, beta_is_logit=not double_beta)
        )
    gated_norm(y, out, z, norm_weight, eps, silu)
