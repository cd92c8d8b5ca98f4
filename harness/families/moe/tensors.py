from collections.abc import Sequence

from torch import Tensor

from harness.families.moe.spec import LOW_BIT
from harness.families.tensors import Case, Family
from harness.judge.official import Official, judge_outputs


class MixtureOfExperts(Family):
    def official(self, case: Case, outputs: Sequence[Tensor]) -> Official:
        return judge_outputs(
            outputs, case.expected, self.settings, with_ratio=LOW_BIT in self.definition.name
        )

    def bytes_read(self, case: Case) -> int | None:
        return None  # routing decides it


FAMILY = MixtureOfExperts
