"""The candidate's process, until its libraries are loaded."""

from harness.process.child import Parent
from harness.process.start_up import starting


def main(socket: str, arena: str, device: str) -> None:
    parent = Parent(socket)
    with starting(parent, device):
        from harness.gpu import rehearsal  # and with it torch
    with rehearsal.rehearsing(rehearsal.CANDIDATE, device):
        from harness.candidate import server

        server.load_triton(device)
    server.serve(parent, int(arena), device)
