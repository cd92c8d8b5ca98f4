import pytest
import torch

from harness.engine.candidate.timed_outputs import TimedOutputs
from harness.engine.candidate.trial import OutputSpec, Program, Trial
from harness.schema.device import CPU


def watched(outputs_of, room_bytes, sample=7, calls=10):
    numbers = iter(range(1, calls + 1))
    specs = [OutputSpec("y", [3, 4], "bfloat16", 99), OutputSpec("count", [], "int32", 99)]
    trial = Trial(Program(lambda: outputs_of(next(numbers)), False, CPU), {}, specs)
    trial.judged = outputs_of(0)
    watch = TimedOutputs(trial, sample, calls, room_bytes)
    for _ in range(calls):
        trial.call()
        watch.look()
    watch.finish()
    return watch


def outputs(y=1.0, count=5, rows=3):
    return [torch.full((rows, 4), y, dtype=torch.bfloat16), torch.tensor(count, dtype=torch.int32)]


@pytest.mark.parametrize("room_bytes", [0, 4 * 28, 1 << 20], ids=["each", "in fours", "together"])
class TestComparedWhenever:
    def test_repeats_keep_only_the_sample(self, room_bytes):
        watch = watched(lambda _: outputs(float("nan")), room_bytes)
        assert (watch.differing, list(watch.kept), watch.kept["sample"][0]) == (0, ["sample"], 7)

    @pytest.mark.parametrize("worst", [1, 4, 5, 10])
    def test_the_call_that_strays_furthest_is_kept(self, room_bytes, worst):
        strays = {3: outputs(1.5), 7: outputs(count=6), worst: outputs(9.0)}
        watch = watched(lambda call: strays.get(call, outputs()), room_bytes)
        (call, furthest), (_, sample) = watch.kept["furthest"], watch.kept["sample"]
        assert (watch.differing, call) == (3, worst)
        assert all(map(torch.equal, furthest + sample, outputs(9.0) + outputs(count=6)))

    def test_a_call_of_another_shape_keeps_its_number(self, room_bytes):
        watch = watched(lambda call: outputs(rows=2 if call == 6 else 3), room_bytes)
        call, (y, _) = watch.kept["furthest"]
        assert (watch.differing, call, y.shape) == (1, 6, (2, 4))
