import torch

if not torch.cuda.is_available():
    from harness.candidate.interpreter import patch

    patch()
