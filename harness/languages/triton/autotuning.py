"""A GPU may pick any of an autotuned kernel's configurations, so each is noted, and run in a round."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from harness.languages.triton import journal
from harness.languages.triton.journal import MOST_CONFIGS, KernelLaunch

SKIPPED = (OutOfResources, CompileTimeAssertionFailure, PTXASError)  # a tuner goes on to the next

_stock_run, _stock_bench = Autotuner.run, Autotuner._bench


@dataclass
class Round:
    configs: list[str] = field(default_factory=list)  # that ran in it
    more: bool = False


def watch() -> None:
    """On a GPU. Only tuning is seen, beside which one more call for each configuration is nothing."""

    def bench(tuner: Autotuner, *args: Any, config: Any, **kwargs: Any) -> Any:
        times = _stock_bench(tuner, *args, config=config, **kwargs)
        _note(journal.current.tuned, tuner.base_fn.__name__)
        _note(journal.current.unjudged, tuner)
        if times == [math.inf] * 3:
            journal.current.unusable.add((id(config), id(kernel_of(tuner))))
        return times

    Autotuner._bench = bench


def run_interpreted(tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
    """Times mean nothing here, so the first configuration that runs wins.

    It is still tried out first, as on a GPU, so that a kernel which adds to its output does so twice.
    """
    tried = False

    def bench(*args: Any, config: Any, **kwargs: Any) -> list[float]:
        nonlocal tried
        if tried:
            return [1.0] * 3
        _note(journal.current.tuned, tuner.base_fn.__name__)
        times = _stock_bench(tuner, *args, config=config, **kwargs)
        tried = times[0] < math.inf
        return times

    def once(call: Any, **_: Any) -> list[float]:
        call()
        return [0.0] * 3

    choice = alternatives(tuner, args, kwargs)
    tuner._bench, tuner.do_bench = bench, once
    with journal.launching(choice):
        launched = _stock_run(tuner, *args, **kwargs)
    journal.current.settled.add((id(tuner.best_config), id(kernel_of(tuner))))
    if len({_behaviour(tuner, launch.config) for launch in choice}) > 1:
        _note(journal.current.unjudged, tuner)
    return launched


def alternatives(tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[KernelLaunch]:
    """The launch that each configuration would make, through any heuristics. Nothing is run."""
    launches, kernel = [], kernel_of(tuner)
    named = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    describes = any(hasattr(value, "block_shape") for value in named.values())
    for config in _allowed(tuner, args, kwargs):

        def note(*args: Any, grid: Any, warmup: bool, config_: Any = config, **kwargs: Any) -> None:
            launches.append(journal.launch_of(kernel, args, kwargs, config_))

        if config.pre_hook and describes:  # it sets their block shapes
            config.pre_hook(named | config.all_kwargs())
        with mock.patch.object(kernel, "run", note):
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
    return launches


@contextmanager
def round_of(number: int, *, interpreted: bool) -> Iterator[Round]:
    """In the block, each tuner takes the `number`th of the configurations that it has left to judge."""
    usual_run, record = Autotuner.run, Round()

    def run(tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
        left = _left(tuner, args, kwargs, interpreted) if tuner in journal.current.unjudged else []
        record.more |= len(left) > number + 1
        for config in left[number : number + 1]:
            configs, tuner.configs = tuner.configs, [config]
            try:
                with suppress(*SKIPPED):
                    launched = _stock_run(tuner, *args, **kwargs)
                    _note(record.configs, _described(tuner, config))
                    return launched
            except Exception as error:
                error.add_note(f"with {_described(tuner, config)}")
                raise
            finally:
                tuner.configs = configs
        return usual_run(tuner, *args, **kwargs)

    with mock.patch.object(Autotuner, "run", run):
        yield record


def kernel_of(tuner: Any) -> Any:
    while hasattr(tuner.fn, "run"):
        tuner = tuner.fn
    return tuner


def _allowed(tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """What pruning leaves. Of too many, a spread from the first to the last."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
    if len(configs) <= MOST_CONFIGS:
        return configs
    journal.current.capped[kernel_of(tuner).__name__] = len(configs)
    return [configs[i * (len(configs) - 1) // (MOST_CONFIGS - 1)] for i in range(MOST_CONFIGS)]


def _left(tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any], interpreted: bool) -> list[Any]:
    kernel, configs = id(kernel_of(tuner)), _allowed(tuner, args, kwargs)
    usable = [config for config in configs if (id(config), kernel) not in journal.current.unusable]
    if not interpreted:
        return usable
    distinct = {_behaviour(tuner, config): config for config in reversed(usable)}
    done = [_behaviour(tuner, c) for c in configs if (id(c), kernel) in journal.current.settled]
    return [
        config
        for config in usable
        if distinct[key := _behaviour(tuner, config)] is config and key not in done
    ]


def _behaviour(tuner: Autotuner, config: Any) -> Hashable:
    """What the interpreter can see of a configuration: warps and stages are nothing to it."""
    return repr({k: v for k, v in config.all_kwargs().items() if k in tuner.arg_names}), config.pre_hook


def _described(tuner: Autotuner, config: Any) -> str:
    values = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return f"{kernel_of(tuner).__name__}[{', '.join(f'{name}={value}' for name, value in values.items())}]"


def _note(items: list[Any], item: object) -> None:
    if item not in items:
        items.append(item)
