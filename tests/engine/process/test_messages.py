import math
import subprocess
import sys
import tempfile

import pytest
import torch

from harness.engine.candidate.requests import Done, Failed, Load
from harness.engine.process.arena import Arena
from harness.engine.process.child import decode, encode
from harness.judge.tensors import same_bits
from harness.schema.device import CPU
from harness.schema.failure import Failure


def test_tensors_and_numbers_cross_unchanged():
    numbers = {"flag": True, "count": 1, "scale": 1.0, "limit": math.inf, "absent": None}
    tensors = {"x": torch.randn(3, 5).bfloat16().T, "none": torch.empty(0, 2), "one": torch.tensor(7)}
    with tempfile.TemporaryFile() as file:
        line = encode(Load(inputs=numbers | tensors, outputs=[]), Arena(file.fileno(), CPU))
        inputs = decode(line, [Load], Arena(file.fileno(), CPU)).inputs
    assert list(inputs) == [*numbers, *tensors]
    assert [repr(inputs[name]) for name in numbers] == [repr(x) for x in numbers.values()]
    assert all(same_bits(inputs[name], x) for name, x in tensors.items())


def test_a_failure_crosses_with_a_raw_file_name_in_it():
    line = encode(Failed(failure=Failure("build-error", "bad \udcff name", official="COMPILE_ERROR")))
    failure = decode(line, [Done, Failed]).failure
    assert (failure.finding.message, failure.official) == ("bad ? name", "COMPILE_ERROR")


def test_a_message_of_another_type_or_form_is_refused():
    with pytest.raises(KeyError):
        decode(encode(Done()), [Failed])
    with pytest.raises(ValueError, match="verdict"):
        decode(encode(Failed(failure=Failure("crash", ""))).replace(b'"fail"', b'"pass"'), [Failed])


def test_a_worker_starts_before_anything_slow_is_loaded():
    program = "import sys, harness.engine.backends.worker; print({'pydantic', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
