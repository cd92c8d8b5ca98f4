"""Turns the weights of transformers' Gated DeltaNet layers into `GatedDeltaNet`'s."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...common.checks import FLOATS, expect


def convert(
    weights: Mapping[str, Tensor],
    hidden_size: int,
    key_heads: int,
    value_heads: int,
    key_size: int,
    value_size: int,
    conv_width: int,
) -> dict[str, Tensor]:
    keys, values = key_heads * key_size, value_heads * value_size
    # Each model's norm, output projection, and the rows of its input projections in `in_proj`'s order.
    models: list[tuple[str, str, dict[str, int]]] = [
        ("norm", "out_proj", {"in_proj_qkvz": 2 * keys + 2 * values, "in_proj_ba": 2 * value_heads}),
        ("norm", "out_proj", {
            "in_proj_qkv": 2 * keys + values, "in_proj_z": values,
            "in_proj_a": value_heads, "in_proj_b": value_heads,
        }),
        ("o_norm", "o_proj", {
            "q_proj": keys, "k_proj": keys, "v_proj": values, "g_proj": values,
            "a_proj": value_heads, "b_proj": value_heads,
        }),
    ]  # fmt: skip
    norm, output, inputs = max(models, key=lambda model: sum(f"{x}.weight" in weights for x in model[2]))
    shapes = {
        **{f"{name}.weight": (rows, hidden_size) for name, rows in inputs.items()},
        "conv1d.weight": (2 * keys + values, 1, conv_width),
        "A_log": (value_heads,),
        "dt_bias": (value_heads,),
        f"{norm}.weight": (value_size,),
        f"{output}.weight": (hidden_size, values),
    }
    if set(weights) != set(shapes):
        missing, unknown = sorted(set(shapes) - set(weights)), sorted(set(weights) - set(shapes))
        raise ValueError(
            f"pass one layer's weights, with no prefix: missing {missing}, unknown {unknown[:8]}"
        )
    for name, shape in shapes.items():
        expect(name, weights[name], shape, FLOATS)

    parts = [weights[f"{name}.weight"] for name in inputs]
    if "in_proj_qkvz" in inputs:  # Qwen3-Next groups its rows by key head.
        group = value_heads // key_heads
        b, a = _ungroup(parts[1], key_heads, group, group)
        parts = [*_ungroup(parts[0], key_heads, key_size, key_size, *[group * value_size] * 2), a, b]
    return {
        "in_proj.weight": torch.cat(parts),
        "conv_weight": weights["conv1d.weight"][:, 0].T,
        "A_log": weights["A_log"],
        "dt_bias": weights["dt_bias"],
        "norm_weight": weights[f"{norm}.weight"],
        "out_proj.weight": weights[f"{output}.weight"],
    }


def _ungroup(weight: Tensor, groups: int, *sizes: int) -> list[Tensor]:
    return [part.flatten(0, 1) for part in weight.unflatten(0, (groups, -1)).split(sizes, dim=1)]
