"""The referee's process: a job in, an outcome out."""

from harness.process.child import Parent
from harness.process.start_up import warming_up
from harness.referee.pool import ProcessPool


def main(socket: str, device: str, hardware: str, spares: str) -> None:
    pool = ProcessPool(device, int(spares))  # first, so that the candidates' processes import torch meanwhile
    with warming_up(device, judges=True):
        from harness.referee import server
    server.serve(Parent(socket), pool, hardware)
