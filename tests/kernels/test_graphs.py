"""The serving calls under torch.compile and CUDA graphs, and the package loaded under a second name."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch

import gdn_kernels
import gdn_oracle as oracle
import harness_kernels

DEVICE = oracle.DEVICE
# Inductor on a CPU would spend a minute in the C++ compiler; tracing and functionalising are the same.
BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"
SIZE = 128 if DEVICE == "cuda" else 16
HEADS = (1, 2) if DEVICE == "cuda" else (1, 1)


def decode_step(batch, library=gdn_kernels):
    """A function of tensors that changes some of them, and those tensors."""

    def step(slots, q, k, v, state, A_log, a, dt_bias, b, buffer):
        common = (q, k, v, state, slots, A_log, a, dt_bias, b)
        drafted, _ = library.gated_delta_rule_mtp(*common, disable_state_update=True)
        kept, _ = library.gated_delta_rule_mtp(
            *common, intermediate_states_buffer=buffer, disable_state_update=True
        )
        output, _ = library.gated_delta_rule_decode_pretranspose(
            q[:, :1], k[:, :1], v[:, :1], None, A_log, a[:, :1], dt_bias, b[:, :1],
            initial_state=state, initial_state_indices=slots,
        )  # fmt: skip
        return torch.cat([drafted, kept, output], dim=1)

    x = oracle.make_inputs((batch, 2), 4, heads=HEADS, dim=SIZE, keys="raw")
    buffer = x.state.new_zeros(4, 2, *x.state.shape[1:])
    return step, [torch.arange(batch, device=DEVICE), *vars(x).values(), buffer]


def layer_step(batch):
    torch.manual_seed(0)
    layer = gdn_kernels.GatedDeltaNet(32, *HEADS, SIZE, device=DEVICE, dtype=torch.bfloat16)

    def step(slots, cu_seqlens, prompt, draft, accepted, *parts):
        cache, snapshots = gdn_kernels.LayerCache(*parts[:2]), gdn_kernels.LayerCache(*parts[2:])
        first = layer(prompt, cache, slots, cu_seqlens=cu_seqlens)
        second = layer(draft, cache, slots, snapshots=snapshots)
        layer.rollback(cache, slots, snapshots, accepted)
        return torch.cat([first, second.flatten(0, 1)])

    slots, bounds = torch.arange(batch, device=DEVICE), torch.arange(batch + 1, device=DEVICE) * 5
    prompt, draft = (torch.randn(*shape, 32, device=DEVICE).bfloat16() for shape in ([5 * batch], [batch, 2]))
    return step, [
        slots,
        bounds,
        prompt,
        draft,
        torch.ones_like(slots),
        *layer.new_cache(4),
        *layer.new_snapshots(4, 2),
    ]


def assert_same_effects(step, run, tensors):
    copies = [tensor.clone() for tensor in tensors]
    expected = step(*copies)
    assert expected.any()
    torch.testing.assert_close([run(*tensors), *tensors], [expected, *copies], rtol=0, atol=0)


@pytest.mark.parametrize("make", [decode_step, layer_step])
def test_it_compiles_as_one_graph_at_fixed_and_changing_batch_sizes(make):
    step, _ = make(2)
    compiled = torch.compile(step, fullgraph=True, backend=BACKEND)
    for batch in (2, 3):
        assert_same_effects(step, compiled, make(batch)[1])


@pytest.mark.gpu
@pytest.mark.parametrize("make", [decode_step, layer_step])
def test_a_captured_graph_follows_new_values_slots_and_lengths(make):
    step, tensors = make(2)
    step(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step(*tensors)
    tensors[0].copy_(torch.tensor([3, 0]))
    tensors[3].normal_()
    if make is layer_step:
        tensors[1][1] = 1
    assert_same_effects(step, lambda *_: graph.replay() or output, tensors)


def test_a_second_copy_of_the_package_keeps_its_own_operators(monkeypatch):
    name, path = "packed-entry_1", Path(harness_kernels.__file__)
    spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=[str(path.parent)])
    second = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, second)
    spec.loader.exec_module(second)
    second = importlib.import_module(f"{name}.gdn")
    assert_same_effects(decode_step(1, second)[0], *decode_step(1))
    assert (
        torch.ops.packed_entry_1_gdn_decode.advance_pool
        is not torch.ops.harness_kernels_gdn_decode.advance_pool
    )
