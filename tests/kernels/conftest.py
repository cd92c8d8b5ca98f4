import torch

if not torch.cuda.is_available():
    from harness.languages.triton.interpreter import patch

    patch()
