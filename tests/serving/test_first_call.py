"""`harness.apply` changes no answer, whatever a solution with a stored pass does."""

import collections
import functools
import os
import random
import sys
import textwrap
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import harness
import toys
from harness.dataset.load import open_dataset
from harness.engine.gpu.devices import hardware_name
from harness.results.store import Store
from harness.schema.result import Environment, ReferenceReport
from harness.serving.ownership import is_unshared
from harness.solutions.pack import pack_script

pytestmark = pytest.mark.filterwarnings("ignore:kernel (differs|is no longer)")

MATRIX = ("float32", "n", "d")
marked = harness.operator("toy")


@pytest.fixture
def applied(tmp_path):
    """A block in which `source` has passed for an operator of [4, 64] tensors."""

    def block(source, inputs="x", outputs="y", device="cpu", **more):
        specs = [dict.fromkeys(names, MATRIX) for names in (inputs, outputs)]
        definition = toys.definition("def run(*inputs): ...", *specs, axes={"d": 64}, **more)
        workload, file = toys.workload(n=4), tmp_path / "kernel.py"
        folder = toys.write_dataset(tmp_path / "dataset", definition, workload)
        file.write_text(f"import torch  # {tmp_path}\n{textwrap.dedent(source)}\n")
        solution = pack_script(file, definition).solution
        job = toys.job(definition, workload, solution)
        job.workload_digest = open_dataset(str(folder)).workload_digest(definition, workload)
        hardware = hardware_name("cpu") if device == "cpu" else torch.cuda.get_device_name()
        result = job.unjudged(solution, ReferenceReport(verdict="pass"), Environment(hardware=hardware))
        with Store.open() as store:
            result = result.model_copy(update={"latency_ms": 1.0})
            store.add(result, solution, workload, dataset="", revision=None, source=str(file))
        return harness.apply(folder)

    return block


def served(block, model):
    """How many calls the solution took, given that the model's answers are what they are without it."""
    torch.manual_seed(0)
    plain = model()
    torch.manual_seed(0)
    with block as used:
        under = model()
    torch.testing.assert_close(under, plain, equal_nan=True)
    return used.counts.total()


def calls(function, scales=(1,) * 8):
    return lambda: [function(scale * torch.randn(4, 64)) for scale in scales]


DOUBLE = "def run(x): return x * 2"


def test_the_function_is_not_called_again_once_a_solution_agrees(applied):
    seen = []
    double = marked(lambda x: seen.append(1) or x + x)
    with applied(DOUBLE) as used:
        calls(double)()
    assert used.counts == {"kernel": 8} and len(seen) == 2  # on the call's values, and on random ones


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 + 1,
        lambda x: (x * 2).double(),
        lambda x: (x * 2).flatten(),
        lambda x: (x * 2, x * 3),
        lambda x: x.mul_(2),
        lambda x: x.clamp_(-10, 10) * 2,
        lambda x: x * 2 + 1e-9 * torch.randn(4, 64),
        lambda x: x * 2 * torch.ones((), requires_grad=True),
    ],
)
def test_a_function_that_does_something_else_keeps_its_calls(applied, function):
    assert served(applied(DOUBLE), calls(marked(function), [1] * 9 + [100])) == 0


def test_a_difference_is_told_once_and_the_function_runs_once_a_call(applied):
    seen = []
    triple = marked(lambda x: seen.append(1) or x * 3)
    with pytest.warns(RuntimeWarning, match="kernel differs from the function for toy") as told:
        assert served(applied(DOUBLE), calls(triple)) == 0
    assert len(told) == 1 and len(seen) == 16


@pytest.mark.parametrize("warm_up", [torch.zeros, torch.ones])
def test_a_warm_up_on_constants_proves_nothing(applied, warm_up):
    swapped = marked(lambda b, a: a - 2 * b)
    block = applied("def run(x, w): return x - 2 * w", "xw")
    makers = [warm_up, torch.randn, torch.randn]
    assert served(block, lambda: [swapped(make(4, 64), make(4, 64)) for make in makers]) == 0


def test_keywords_and_one_tensor_given_twice_are_served(applied):
    minus = marked(lambda w, x: x - 2 * w)

    def model():
        a, b = torch.randn(2, 4, 64)
        return [[minus(a, a), minus(a, b), minus(a, x=b), minus(x=a, w=b), minus(w=a, x=b)] for _ in range(2)]

    assert served(applied("def run(x, w): return x - 2 * w", "xw"), model) == 10


GAIN = 2


def test_the_function_takes_its_calls_back_when_a_constant_that_it_reads_changes(applied, monkeypatch):
    shift, config = 0, types.SimpleNamespace(signs={"x": 1})
    function, x = marked(lambda x: config.signs["x"] * x * GAIN + shift), torch.ones(4, 64)
    with applied(DOUBLE) as used:
        found = [function(x)]
        for shift, config.signs["x"], gain in [(1, 1, 2), (0, -1, 2), (0, 1, 5), (0, 1, 2)]:  # noqa: B007
            monkeypatch.setitem(globals(), "GAIN", gain)
            found.append(function(x))
    assert [y[0, 0] for y in found] == [2, 3, -2, 5, 2] and used.counts == {"kernel": 2}


class Gains:
    def __init__(self):
        self.factor, self.table, self.items = 2.0, {"y": 2.0}, [2.0]

    def times(self, x):
        return x * self.factor


def reading(gains):
    def helper(x):
        return x * gains.factor

    def of(owner, key="y"):
        return owner.table[key]

    doubled = functools.partial(Gains.times, gains)
    return {
        "helper": lambda x: helper(x),
        "method": lambda x: gains.times(x),
        "whole object": lambda x: x * of(gains),
        "library's method": lambda x: x * gains.table.get("y"),
        "comprehension": lambda x: sum(x * gains.items[i] for i in range(1)),
        "partial": lambda x: doubled(x),
    }


@pytest.mark.parametrize("way", reading(None))
def test_a_constant_is_followed_wherever_it_is_read(applied, way):
    gains, x = Gains(), torch.ones(4, 64)
    function, found = marked(lambda x: read(x)), []
    read = reading(gains)[way]
    with applied(DOUBLE) as used:
        for factor in (2.0, 2.0, 3.0, 2.0):
            gains.factor = gains.table["y"] = gains.items[0] = factor
            found.append(function(x)[0, 0])
    assert found == [2, 2, 3, 2] and used.counts == {"kernel": 3}


@pytest.mark.parametrize("way", ["tensor", "method", "module", "array"])
def test_a_function_that_reads_a_tensor_of_its_own_keeps_its_calls(applied, way):
    layer, x = torch.nn.Linear(64, 64, bias=False).requires_grad_(False), torch.ones(4, 64)
    weight = layer.weight.copy_(2 * torch.eye(64))
    array = weight.numpy()
    function = {
        "tensor": lambda x: x @ weight,
        "method": lambda x: x @ weight.float(),
        "module": lambda x: layer(x),
        "array": lambda x: x @ torch.from_numpy(array),
    }[way]
    function = marked(function)
    with applied(DOUBLE) as used:
        first = function(x)
        weight.data.mul_(1.5)
        assert (first[0, 0], function(x)[0, 0]) == (2, 3)
    assert not used.counts and "could change unseen" in str(used.fallbacks)


def test_what_the_function_itself_changes_is_no_constant(applied):
    seen, counts, act = [], {"calls": 0}, torch.nn.Identity()

    def function(x):
        seen.append(x)
        counts["calls"] += 1
        return act(torch.mul(x, 2))

    function = marked(function)
    assert served(applied(DOUBLE), lambda: [function(torch.ones(4, 64)) for _ in range(3)]) == 3


@pytest.mark.parametrize("keep", [lambda y: y, lambda y: types.SimpleNamespace(y=y)])
def test_a_function_may_replace_a_tensor_that_it_keeps(applied, keep):
    last = keep(torch.zeros(4, 64))

    def function(x):
        nonlocal last
        assert last is not None
        last = keep(x + 1)
        return x * 2

    with torch.inference_mode(), applied(DOUBLE):
        assert marked(function)(torch.ones(4, 64))[0, 0] == 2


def test_the_random_values_of_a_check_never_reach_the_functions_own_buffer(applied):
    buffer = torch.empty(4, 64)
    function = marked(lambda x: torch.mul(x.abs(), 2, out=buffer))
    assert served(applied(DOUBLE), lambda: function(torch.ones(4, 64)).clone()) == 0


def test_an_error_of_the_functions_is_the_callers(applied):
    checked = marked(lambda x: x * 2 if x.min() >= 0 else 1 / 0)
    with applied(DOUBLE) as used:
        with pytest.raises(ZeroDivisionError):
            checked(-torch.ones(4, 64))
        checked(torch.ones(4, 64))
    assert used.counts == {"kernel": 1}


def test_a_solution_that_overflows_where_the_function_does_not_is_not_served(applied):
    block = applied("def run(x): return x.exp() / x.exp().sum(-1, keepdim=True)")
    assert served(block, calls(marked(lambda x: x.softmax(-1)), [1, 1, 100])) == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write", ["x.clamp_(-1e9, 1e9)", "if x.max() > 50: x.clamp_(-50, 50)", "x.numpy()[x.numpy() > 50] = 50"]
)
def test_a_solution_that_writes_an_input_on_some_values_is_not_served(applied, write, mode):
    tanh = marked(lambda x: x.tanh())
    model = mode()(lambda: [tanh(x := scale * torch.randn(4, 64)) + x for scale in (1, 1, 1e10)])
    assert served(applied(f"def run(x):\n    {write}\n    return x.tanh()"), model) == 0


def test_a_write_that_no_check_could_see_raises(applied):
    tanh = marked(lambda x: x.tanh())
    with applied("def run(x):\n    if x.max() > 1e8: x.clamp_(-9, 9)\n    return x.tanh()") as used:
        calls(tanh, [1, 1])()
        with pytest.raises(RuntimeError, match="kernel spoilt this call of toy"):
            calls(tanh, [1e9])()
        calls(tanh, [1e9])()
    assert used.counts == {"kernel": 2} and used.fallbacks.total() == 1


@pytest.mark.parametrize(
    ("body", "count"),
    [("return x.add_(w)", 3), ("return x + w", 0), ("x.sub_(w); return x", 0), ("return x.add_(w) * 1", 0)],
)
def test_an_operator_in_place_is_served_by_a_solution_that_writes_alike(applied, body, count):
    add = marked(lambda x, w: x.add_(w))

    def model():
        x, w = torch.randn(2, 4, 64)
        assert all(add(x, w) is x for _ in range(3))
        return [x, add(w, w)]  # a kernel may read what it has already written

    assert served(applied(f"def run(x, w): {body}", "xw"), model) == count


def test_the_function_does_not_start_again_on_inputs_that_are_half_written(applied):
    add, x = marked(lambda x: x.add_(1)), torch.zeros(4, 64)
    with applied("def run(x):\n    x.add_(1)\n    assert x.min() != 2\n    return x"):
        add(x)
        with pytest.raises(RuntimeError, match="may have written a part of its inputs"):
            add(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("fresh_calls", [0, 5])
@pytest.mark.parametrize("form", ["y", "y.view(4, 64)", "y.detach()", "(y,)", "y.new().set_(y)"])
def test_a_ring_of_buffers_is_copied_whenever_it_begins(applied, form, fresh_calls, mode):
    source = f"""
        import itertools
        fresh = (torch.empty(4, 64) for _ in range({fresh_calls}))
        buffers = itertools.chain(fresh, itertools.cycle([torch.empty(4, 64) for _ in range(7)]))
        def run(x):
            y = torch.mul(x, 2, out=next(buffers))
            return {form}
    """
    assert served(applied(source), mode()(calls(marked(lambda x: x * 2), [1] * 20))) == 20


def test_a_buffer_from_numpy_is_copied(applied):
    source = "kept = torch.empty(4, 64).numpy()\ndef run(x): return torch.from_numpy(kept).copy_(x * 2)"
    assert served(applied(source), calls(marked(lambda x: x * 2))) == 8


def test_only_memory_that_another_holds_counts_as_shared():
    kept, owner = torch.empty(4), torch.empty(4)
    owner.grad, storage = torch.empty(4), torch.UntypedStorage(16)
    new = [torch.empty(4), torch.empty(2, 4).view(8)[1:]]
    held = [kept, kept[:], owner.grad, torch.empty(0).set_(storage), *torch.empty(4).chunk(2)]
    assert [is_unshared(new, index) for index in range(2)] == [True] * 2
    assert [is_unshared(held, index) for index in range(6)] == [False] * 6


@pytest.mark.parametrize("body", ["return x, x", "y = x.clone(); return y, y"])
def test_outputs_share_no_memory_where_the_functions_do_not(applied, body):
    pair = marked(lambda x: (x.clone(), x.clone()))

    def model(x):
        first, second = pair(x)
        return first.add_(1), second.add_(2), x

    assert served(applied(f"def run(x): {body}", outputs="yz"), calls(model)) == 8


def test_a_function_that_returns_a_view_keeps_its_calls(applied):
    view = marked(lambda x: x[:])
    assert served(applied("def run(x): return x * 1"), calls(lambda x: view(x).add_(1) + x)) == 0


@pytest.mark.parametrize(
    "pack", [list, collections.namedtuple("Pair", "y z")._make, lambda p: dict(enumerate(p))]
)
def test_outputs_have_the_functions_container_strides_and_mode(applied, pack):
    pair = marked(lambda x: pack([x * 2, x * 3]))
    source = "@torch.inference_mode()\ndef run(x): return (x.T * 2).contiguous().T, x * 3"
    with applied(source, outputs="yz") as used:
        for answer in calls(pair, [1, 1])():
            assert type(answer) is type(pack([0, 0]))
            assert answer[0].is_contiguous() and not answer[1].is_inference()
    assert used.counts == {"kernel": 2}


def test_each_state_of_autocast_is_a_kind_of_its_own(applied):
    project = marked(lambda x: x @ torch.eye(64))

    def model():
        modes = [
            torch.autocast("cpu", kind, enabled=bool(kind)) for kind in (None, torch.bfloat16, torch.half)
        ]
        return [mode(project)(torch.randn(4, 64)) for mode in modes * 2]

    source = "def run(x): return x.bfloat16() if torch.is_autocast_enabled('cpu') else x.clone()"
    assert served(applied(source), model) == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_and_forward_gradients_see_the_function(applied):
    double, x = marked(lambda x: x * 2), torch.randn(4, 64)

    def model():
        double(x)
        traced = [torch.jit.trace(lambda x: double(x), x * 0, check_trace=False), make_fx(double)(x * 0)]
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(double(forward_ad.make_dual(x, x))).tangent
        return [tangent, *(function(x) for function in traced)]

    assert served(applied("def run(x): return torch.from_numpy(x.numpy() * 2)"), model) == 1


FLIPS = """
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    torch.set_num_threads(torch.get_num_threads() + 1)
    torch.set_float32_matmul_precision("medium")
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.backends.fp32_precision = "tf32"
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.backends.mkldnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_autocast_enabled("cpu", True)
    torch.autograd.set_detect_anomaly(True)
    torch.set_printoptions(precision=1)
    torch.manual_seed(5)
    torch.rand(1)
    import random; random.seed(5)
    import numpy; numpy.random.seed(5)
    import os; os.environ["TRITON_F32_DEFAULT"] = "tf32x3"
    __import__("torch._dynamo")._dynamo.config.suppress_errors = True
"""


def global_settings():
    backends, matmul = torch.backends, torch.backends.cuda.matmul
    return [
        (torch.get_default_dtype(), torch.get_default_device(), torch._C._len_torch_function_stack()),
        (torch.is_grad_enabled(), torch.is_anomaly_enabled(), torch.is_autocast_enabled("cpu")),
        (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), str(torch.tensor(0.123))),
        (torch.get_float32_matmul_precision(), matmul.allow_tf32, matmul.fp32_precision),
        (backends.fp32_precision, backends.mkldnn.matmul.fp32_precision, backends.mkldnn.enabled),
        (matmul.allow_bf16_reduced_precision_reduction, backends.cuda.flash_sdp_enabled()),
        (backends.cudnn.allow_tf32, backends.cudnn.benchmark, backends.cudnn.conv.fp32_precision),
        (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()),
        (os.environ.get("TRITON_F32_DEFAULT"), sys.modules["torch._dynamo"].config.suppress_errors),
    ]


@pytest.mark.parametrize("in_calls", [False, True])
@pytest.mark.parametrize("flip", textwrap.dedent(FLIPS).strip().splitlines())
def test_global_settings_stay_as_they_were(applied, flip, in_calls):
    __import__("torch._dynamo")
    double, x = marked(lambda x: x * 2), torch.randn(4, 64)
    block = applied(f"def run(x):\n    {flip}\n    return x * 2" if in_calls else f"{flip}\n{DOUBLE}")
    before = global_settings()
    with block as used:
        for _ in range(3):
            assert double(x).equal(x * 2) and global_settings() == before
    assert used.counts.total() == (0 if in_calls else 3)


def test_a_sampler_is_never_served(applied):
    block = applied(DOUBLE, ["probs"], op_type="sampling")
    with block as used:
        marked(lambda x: x * 2)(torch.ones(4, 64))
    assert list(used.fallbacks) == ["toy is random, and a solution would draw other samples"]


def test_threads_do_not_meet_in_a_solutions_scratch_memory(applied):
    source = """
        import time
        scratch = torch.empty(4, 64)
        def run(x):
            scratch.copy_(x)
            time.sleep(1e-4)
            return scratch * 2
    """
    double = marked(lambda x: x * 2)
    with applied(source) as used, ThreadPoolExecutor(4) as threads:
        right = list(threads.map(lambda _: double(x := torch.randn(4, 64)).equal(x * 2), range(100)))
    assert all(right) and used.counts["kernel"] > 90


def test_what_another_thread_draws_during_a_check_is_not_drawn_again(applied, monkeypatch):
    drawn = []

    def elsewhere():
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(1).item()))
        thread.start(), thread.join()

    monkeypatch.setattr(sys, "elsewhere", elsewhere, raising=False)
    block = applied("import sys\ndef run(x): return sys.elsewhere() or x * 2")
    with block as used, ThreadPoolExecutor(1) as threads:
        threads.submit(marked(lambda x: x * 2), torch.ones(4, 64)).result()
    assert used.counts == {"kernel": 1} and len(set(drawn)) == len(drawn) == 3


@pytest.mark.gpu
def test_on_a_gpu_the_stream_and_the_random_state_stay_and_a_buffer_is_copied(applied):
    source = """
        torch.manual_seed(5)
        torch.cuda.set_stream(torch.cuda.Stream())
        y = torch.empty(4, 64, device="cuda")
        def run(x): return torch.mul(x, 2, out=y)
    """
    double, stream = marked(lambda x: x * 2), torch.cuda.current_stream()
    block = applied(source, device="cuda")
    assert served(block, lambda: [double(torch.randn(4, 64, device="cuda")) for _ in range(8)]) == 8
    assert torch.cuda.current_stream() == stream
