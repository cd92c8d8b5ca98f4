"""What is known of an operator family without looking at a tensor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from harness.formats.definition import Definition, TensorSpec
from harness.formats.workload import Workload


@dataclass(frozen=True)
class Spec:
    """Each family's `spec.py` has one, named SPEC."""

    matches: Callable[[Definition], bool] = lambda _: True  # by name where the official judge goes by name
    limits: Mapping[str, float] = field(default_factory=dict)  # settings that differ from the defaults
    dense: bool = False  # every byte of every input must be read
    edge_workloads: Callable[[Definition], dict[str, Workload]] = lambda _: {}  # their axes, by case name


def row_axes(output: TensorSpec) -> int:
    """How many leading axes number an output's rows: its tokens, or the heads of each state."""
    shape = output.shape or []
    return 2 if len(shape) > 2 and (shape[1] == "seq_len" or is_state(output)) else min(len(shape), 1)


def is_state(tensor: TensorSpec) -> bool:
    """A square matrix per sequence and head, as any linear attention's state is."""
    shape = tensor.shape or []
    return len(shape) == 4 and shape[2] == shape[3]
