"""Calls of marked functions, sent to the fastest stored solution that passed."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.compiler import is_compiling

from harness.dataset.load import Dataset, open_dataset
from harness.formats.errors import as_input_errors, suggest
from harness.formats.files import AnyPath
from harness.gpu.devices import hardware_name
from harness.process.health import describe_error
from harness.serving.calls import Call, Misfit, capturing_graph, key_of, read_call
from harness.serving.evidence import ranked, read_trials
from harness.serving.operator import DECLINED, Operator, opened
from harness.serving.recent import Recent
from harness.serving.routes import Function, Route, built
from harness.serving.used import Tally, Used

Choice = tuple[Route | None, Tally]

_MOST_KEYS = 4096  # past it, refusals are worked out anew, so that changing numbers cannot fill the memory


@contextmanager
def apply(folder: AnyPath) -> Iterator[Used]:
    """Calls of marked functions go to the fastest solution that passed on the dataset `folder`.

    Only one that passed on this hardware, with the call's sizes and numbers; otherwise the function runs.
    Solutions run in this process.
    """
    with as_input_errors():
        dispatcher = _Dispatcher(open_dataset(os.fspath(folder)))
    with opened(dispatcher.answer, answers=True):
        yield dispatcher.used


class _Dispatcher:
    def __init__(self, dataset: Dataset) -> None:
        self.used = Used()
        self._dataset, self._trials = dataset, read_trials(dataset)
        self._routes: dict[tuple[Any, ...], Choice] = {}
        self._recent: Recent[Choice] = Recent()
        self._built: dict[tuple[str, torch.device], Function] = {}
        self._dropped: set[tuple[str, str]] = set()  # definition and solution
        self._told: set[object] = set()
        self._choosing = threading.RLock()

    def answer(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_compiling():
            return DECLINED
        while True:
            route, tally = (not kwargs and self._recent.find(operator, args)) or self._keyed(
                operator, args, kwargs
            )
            if route is not None and route.conditional and (obstacle := route.obstacle()):
                route, tally = self._choice(obstacle)
            if route is None:
                tally.add()
                return DECLINED
            try:
                outputs = route.answer(args, kwargs)
            except Exception as error:
                self._drop(operator.name, route.name, error)
            else:
                tally.add()
                return outputs

    def _keyed(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Choice:
        key = key_of(operator, args, kwargs)
        return self._routes.get(key) or self._choose(key, operator, args, kwargs)

    def _choose(
        self, key: tuple[Any, ...], operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Choice:
        with self._choosing:
            if key in self._routes:
                return self._routes[key]
            known = self._dataset.definitions
            if operator.name not in known:
                reason = f'{self._dataset.label} has no definition "{operator.name}"'
                return self._kept(key, f"{reason}. {suggest(operator.name, known)}".removesuffix(". "))
            try:
                call = read_call(known[operator.name], operator, args, kwargs)
            except Misfit as misfit:
                self._warn(operator, f"not applied: {misfit}")
                return self._kept(key, f"the call does not fit {operator.name}")
            if capturing_graph(call.device):  # a build would break the capture
                return self._choice(
                    f"{operator.name} had not run at these sizes before the CUDA graph's capture"
                )
            choice = self._kept(key, _unlike_the_judged(call) or self._fastest(operator.name, call))
            if key in self._routes and not kwargs:
                self._recent.add(operator, args, choice)
            return choice

    def _choice(self, found: Route | str) -> Choice:
        """Text says why there is no route."""
        if isinstance(found, str):
            return None, self.used._tally(found, answered=False)
        return found, self.used._tally(found.name, answered=True)

    def _kept(self, key: tuple[Any, ...], found: Route | str) -> Choice:
        choice = self._choice(found)
        if len(self._routes) < _MOST_KEYS or isinstance(found, Route):
            self._routes[key] = choice
        return choice

    def _fastest(self, name: str, call: Call) -> Route | str:
        definition, device = self._dataset.definitions[name], call.device
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else hardware_name("cpu")
        passed = ranked(self._trials[name], hardware, call.axes, call.numbers)
        for solution, result in passed:
            if (name, solution.name) not in self._dropped:
                try:
                    if (solution.digest, device) not in self._built:
                        self._built[solution.digest, device] = built(solution, definition, device)
                    return Route(solution, self._built[solution.digest, device], definition, call, result)
                except Exception as error:
                    self._drop(name, solution.name, error)
        if passed:
            return f"every solution for {name} was dropped"
        return f"no current solution for {name} passed on {hardware} with these sizes and numbers"

    def _drop(self, definition: str, solution: str, error: Exception) -> None:
        with self._choosing:
            self._dropped.add((definition, solution))
            self._recent = Recent()
            self._routes = {
                key: (route, tally)
                for key, (route, tally) in self._routes.items()
                if route is None or (key[0].name, route.name) != (definition, solution)
            }
            message = f"{solution} is no longer used for {definition}: it raised {describe_error(error)}"
            self._warn((definition, solution), message)

    def _warn(self, about: object, message: str) -> None:
        if about not in self._told:
            self._told.add(about)
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _unlike_the_judged(call: Call) -> str | None:
    """The judge's tensors are contiguous and aligned, and it asks for no gradient."""
    for name, x in call.tensors.items():
        if x.requires_grad and torch.is_grad_enabled():
            return f'"{name}" needs a gradient; call under torch.no_grad()'
        if not x.is_contiguous():
            return f'"{name}" is not contiguous'
        if x.is_cuda and x.data_ptr() % 16:
            return f'"{name}" is not aligned to 16 bytes'
    return None
