import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from harness.engine.candidate.guards import OwnModes


def test_a_mode_around_one_call_is_not_taken_for_the_solutions_own():
    def run():
        return list(map(type, _get_current_function_mode_stack()))

    function = OwnModes(run)
    with TorchFunctionMode():
        assert function() == run() == [TorchFunctionMode]
    assert function() == [] and not function.unusual
    assert torch._C._len_torch_function_stack() == 0
