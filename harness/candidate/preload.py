"""What the fork server imports, so that a candidate's process starts with it done. No GPU is touched."""

import os

import numpy
import torch

import harness.candidate.interpreter
import harness.candidate.main
import harness.candidate.server

# Each would otherwise draw the same numbers.
os.register_at_fork(after_in_child=numpy.random.seed)
os.register_at_fork(after_in_child=torch.default_generator.seed)

import triton.runtime.cache  # noqa: E402  (last, since only Linux has it)

if triton.knobs.runtime.interpret:
    harness.candidate.interpreter.patch()
    import harness.candidate.launches
else:
    triton.runtime.cache.triton_key()  # hashes the compiler, as a process's first launch would
