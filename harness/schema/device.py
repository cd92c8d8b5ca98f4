"""The device that a process judges on. Importing this loads neither torch nor pydantic."""

from typing import Literal

_SPARE_SHARE = 1 / 16  # of a GPU's memory; less is not worth allocating again


class Device(str):
    """`cpu`, `cuda` or `cuda:N`. It is its own name, which torch, flags and results take as it is."""

    @property
    def is_gpu(self) -> bool:
        return self != "cpu"

    @property
    def interprets(self) -> bool:
        """Whether Triton kernels run in the interpreter, where nothing compiles them unasked."""
        return not self.is_gpu

    @property
    def survives_fork(self) -> bool:
        """A forked process cannot use its parent's CUDA context."""
        return not self.is_gpu

    @property
    def timer(self) -> Literal["cupti", "wall-clock"]:
        """Where CUPTI is unavailable, CUDA events stand in for it."""
        return "cupti" if self.is_gpu else "wall-clock"

    @property
    def memory_bytes(self) -> int:
        """Its own, apart from the host's."""
        import torch

        return torch.cuda.get_device_properties(self).total_memory if self.is_gpu else 0

    @property
    def capability(self) -> tuple[int, int] | None:
        import torch

        return torch.cuda.get_device_capability(self) if self.is_gpu else None

    def synchronize(self) -> None:
        import torch

        if self.is_gpu:
            torch.cuda.synchronize()

    def works(self) -> bool:
        """An illegal address or a failed device-side assertion spoils the CUDA context for good."""
        import torch

        try:
            if self.is_gpu:
                torch.cuda.synchronize()
                torch.zeros(1, device=self).item()
        except RuntimeError:
            return False
        return True

    def release_memory(self) -> None:
        """Give freed memory back to the other processes on this GPU."""
        import torch

        if self.is_gpu and torch.cuda.memory_reserved() > _SPARE_SHARE * self.memory_bytes:
            torch.cuda.empty_cache()


CPU = Device("cpu")
