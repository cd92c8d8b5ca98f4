"""Makes a function that launches kernels usable under torch.compile."""

import functools
import re
from collections.abc import Callable
from typing import ParamSpec

import torch

P = ParamSpec("P")


def mutating_op(name: str, *, mutates: tuple[str, ...]) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Register a fully annotated function that writes into the arguments named in `mutates`.

    The compiler sees one opaque operator. Eager calls skip the dispatcher, which costs more than a decode
    kernel takes. Pass a tensor that is both read and written as one argument, not two.
    """

    def register(launch: Callable[P, None]) -> Callable[P, None]:
        # A family may be loaded twice, as the library and as a packed entry; each copy has its own operators.
        namespace = re.sub(r"\W", "_", launch.__module__.rpartition(".")[0])
        operator = torch.library.custom_op(f"{namespace}::{name}", launch, mutates_args=mutates)

        @functools.wraps(launch)
        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            if torch.compiler.is_compiling():
                operator(*args, **kwargs)
            else:
                launch(*args, **kwargs)

        return call

    return register
