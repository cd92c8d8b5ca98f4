"""What the fork server imports, so that a candidate's process starts with it done. No GPU is touched."""

import os

import numpy
import torch

import harness.engine.candidate.main
import harness.engine.candidate.server
import harness.languages.triton.interpreter

# Each would otherwise draw the same numbers.
os.register_at_fork(after_in_child=numpy.random.seed)
os.register_at_fork(after_in_child=torch.default_generator.seed)

import triton.runtime.cache  # noqa: E402  (last, since only Linux has it)

if triton.knobs.runtime.interpret:
    harness.languages.triton.interpreter.patch()
    import harness.languages.triton.launches
else:
    triton.runtime.cache.triton_key()  # hashes the compiler, as a process's first launch would
