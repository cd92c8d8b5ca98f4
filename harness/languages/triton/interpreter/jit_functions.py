"""Makes interpreted kernels compilable for a while."""

import functools
import inspect
import re
from contextlib import ExitStack
from typing import Any
from unittest import mock

import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction


class JitFunctions:
    """A JITFunction for each interpreted function. Until `stack` closes, their names refer to these."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._made: dict[InterpretedFunction, JITFunction] = {}
        stack.enter_context(triton.knobs.runtime.scope())
        triton.knobs.runtime.interpret = False
        for name, function in list(vars(tl.standard).items()):
            if isinstance(function, InterpretedFunction) and name in vars(tl.tensor):  # as in x.sum()
                stack.enter_context(mock.patch.object(tl.tensor, name, self.of(function)))

    def of(self, value: Any) -> Any:
        """`value` itself, unless it is or holds an interpreted function."""
        if isinstance(value, tl.constexpr) and isinstance(value.value, InterpretedFunction):
            return tl.constexpr(self.of(value.value))
        if type(value) is tuple and any(isinstance(item, InterpretedFunction) for item in value):
            return tuple(map(self.of, value))
        if not isinstance(value, InterpretedFunction):
            return value
        if value not in self._made:
            self._made[value] = JITFunction(value.fn, **value.kwargs)
            self._rebind(value.fn)
        return self._made[value]

    def _rebind(self, function: Any) -> None:
        """Replace whatever the function names, in its closure, its module, or modules reached from those."""
        names = _words(function)
        scopes = [function.__globals__]
        for cell in function.__closure__ or ():
            self._stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = self.of(cell.cell_contents)
        for scope in scopes:  # grows as modules are met
            for name in names & scope.keys():
                value = scope[name]
                if inspect.ismodule(value) and not any(vars(value) is seen for seen in scopes):
                    scopes.append(vars(value))
                elif (jitted := self.of(value)) is not value and scope[name] is value:
                    self._stack.callback(scope.__setitem__, name, value)
                    scope[name] = jitted


@functools.cache
def _words(function: Any) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", inspect.getsource(function)))
