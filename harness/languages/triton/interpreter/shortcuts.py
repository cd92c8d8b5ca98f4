"""Remembers Triton's type objects, which otherwise take half of an interpreted kernel's time to rebuild."""

from typing import Any

import triton.language as tl

_stock_block_init = tl.block_type.__init__
_stock_tensor_init = tl.tensor.__init__
_blocks: dict[tuple[Any, ...], dict[str, Any]] = {}
_tensors: dict[str, dict[str, Any]] = {}


def init_block_type(block: tl.block_type, element_ty: tl.dtype, shape: Any) -> None:
    key = (element_ty.name, *[getattr(side, "value", side) for side in shape])
    if key in _blocks:
        vars(block).update(_blocks[key])
    else:
        _stock_block_init(block, element_ty, shape)
        _blocks[key] = dict(vars(block))


def init_tensor(tensor: tl.tensor, handle: Any, type: tl.dtype) -> None:
    if type.name in _tensors:  # a type's name spells out its shape and its element
        vars(tensor).update(_tensors[type.name], handle=handle)
    else:
        _stock_tensor_init(tensor, handle, type)
        _tensors[type.name] = {**vars(tensor), "handle": None}
