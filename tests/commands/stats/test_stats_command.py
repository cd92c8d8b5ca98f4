import numpy
import pytest
import torch

import toys
from dataset_samples import harness


@pytest.fixture
def known(tmp_path):
    """The output is a stored input of 5 tokens, 2 heads and 4 channels, too large to square in float32."""
    x = torch.randn(5, 2, 4, generator=torch.Generator().manual_seed(0)) * 1e25
    shape = ("float32", "n", "heads", "d")
    definition = toys.definition("def run(x):\n    return x.clone()\n", {"x": shape}, {"y": shape})
    workload = toys.stored(toys.workload("abc", n=5, heads=2, d=4), tmp_path / "x", x=x)
    return x.double().numpy(), [
        "--dataset",
        toys.write_dataset(tmp_path / "data", definition, workload),
        "--workload",
        "ab",
    ]


def test_the_default_is_token_and_population_std(known):
    x, arguments = known
    done = harness("stats", *arguments)
    assert done.exit_code == 0
    assert done.stdout.splitlines() == ["token,std", *(f"{t},{x[t].std():.6e}" for t in range(5))]


def test_every_column_per_head_beside_a_solution_and_a_plot(known, tmp_path):
    x, arguments = known
    (tmp_path / "k.py").write_text("def run(x):\n    y = x.clone()\n    y[3, 1] *= 1.5\n    return y\n")
    flags = ["--mean", "--max-abs", "--nonfinite", "--per-head", "--plot", tmp_path / "plot.svg"]
    done = harness("stats", tmp_path / "k.py", *arguments, *flags)
    table = numpy.genfromtxt(done.stdout.splitlines(), delimiter=",", names=True)
    assert done.exit_code == 1
    assert table.dtype.names[:7] == ("token", "head", "std", "mean", "max_abs", "nonfinite", "solution_std")
    assert table["mean"] == pytest.approx(x.mean(axis=2).ravel(), rel=1e-5)
    assert table["max_abs"] == pytest.approx(abs(x).max(axis=2).ravel(), rel=1e-5)
    assert table["error"] == pytest.approx([0] * 7 + [0.5, 0, 0])
    assert "solution_std, head 1" in (tmp_path / "plot.svg").read_text()
