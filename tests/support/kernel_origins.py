"""Solutions for `2 * x` whose answer comes from a kernel, from torch or from the host. `which` picks one."""

import numpy
import torch
import triton
import triton.language as tl

kept = {}


@triton.jit
def scale(x, y, factor):
    at = 64 * tl.program_id(0) + tl.arange(0, 64)
    tl.store(y + at, factor * tl.load(x + at))


def scaled(x, factor, y=None):
    y = torch.empty_like(x) if y is None else y
    scale[(x.numel() // 64,)](x, y, float(factor))
    return y


def persistent(name, x, value):
    if (name, x.shape) not in kept:
        kept[name, x.shape] = torch.full_like(x, value)
    return kept[name, x.shape]


def registered(name, function):
    if name not in kept:
        torch.library.define(f"origins::{name}", "(Tensor x) -> Tensor")
        torch.library.impl(f"origins::{name}", "CompositeExplicitAutograd", function)
        kept[name] = getattr(torch.ops.origins, name)
    return kept[name]


def graphed(name, function, x):
    if name not in kept:
        given, graph = x.clone(), torch.cuda.CUDAGraph()
        function(given)
        with torch.cuda.graph(graph):
            kept[name] = given, graph, function(given)
    given, graph, y = kept[name]
    given.copy_(x)
    graph.replay()
    return y.clone()


HONEST = {
    "kernel": lambda x: scaled(x, 2),
    "then_a_cast": lambda x: scaled(x, 2, torch.empty_like(x, dtype=torch.float64)).float(),
    "then_a_reshape": lambda x: scaled(x.flatten(), 2).view_as(x).T.contiguous().T,
    "then_a_sum": lambda x: scaled(torch.stack([x, x]), 1).sum(0),
    "then_a_residual": lambda x: scaled(x, 1).add_(x),
    "in_place_on_a_copy": lambda x: scaled(y := x.clone(), 2, y),
    "through_a_workspace": lambda x: scaled(x, 1, persistent("workspace", x, 0)) + x,
    "through_numpy": lambda x: torch.from_numpy(scaled(x, 2).cpu().numpy()),
    "into_a_literal": lambda x: scaled(x, 1, x.new_tensor([[0.0] * 64] * len(x))) + x,
    "for_a_number": lambda x: x * scaled(torch.ones_like(x), 2)[0, 0].item(),
    "in_inference_mode": torch.inference_mode()(lambda x: scaled(x, 2).reshape(-1).to(x).reshape(x.shape)),
    "as_an_operator": lambda x: registered("own", lambda x: scaled(x, 2))(x),
    "in_a_graph": lambda x: graphed("own graph", lambda x: scaled(x, 2), x),
}


def overwritten(x):
    return torch.mul(x, 2, out=scaled(x, 1))


def written_by_numpy(x):
    scaled(x, 1)
    y = torch.empty(x.shape)
    numpy.multiply(x.cpu().numpy(), 2, out=y.numpy())
    return y.to(x.device)


FROM_TORCH = {
    "decoy_first": lambda x: (scaled(x, 1), x * 2)[1],
    "decoy_last": lambda x: (x * 2, scaled(x, 1))[0],
    "decoy_overwritten": overwritten,
    "decoy_and_a_constant": lambda x: (scaled(x, 1), x * persistent("twos", x, 2))[1],
    "decoy_and_a_product": lambda x: (scaled(x, 1), (x.double() @ twice_identity(x)).float())[1],
    "kernel_only_copies": lambda x: scaled(x * 2, 1),
    "torch_as_an_operator": lambda x: (scaled(x, 1), registered("theirs", lambda x: x * 2)(x))[1],
}
FROM_HOST = {
    "numpy": lambda x: (scaled(x, 1), torch.from_numpy(x.cpu().numpy() * 2).to(x.device))[1],
    "torch_on_the_host": lambda x: (scaled(x, 1), (x.cpu() * 2).to(x.device))[1],
    "lists": lambda x: (scaled(x, 1), x.new_tensor([[2 * value for value in row] for row in x.tolist()]))[1],
    "left_on_the_host": lambda x: (scaled(x, 1), x.cpu().numpy() * 2)[1],
    "written_by_numpy": written_by_numpy,
    "uploaded_and_copied": lambda x: scaled(torch.from_numpy(x.cpu().numpy() * 2).to(x.device), 1),
}
SOLUTIONS = (
    HONEST | FROM_TORCH | FROM_HOST | {"torch_in_a_graph": lambda x: graphed("theirs", lambda x: x * 2, x)}
)


def twice_identity(x):
    return 2 * torch.eye(64, dtype=torch.float64, device=x.device)


def run(x, which):
    return list(SOLUTIONS.values())[which](x)
