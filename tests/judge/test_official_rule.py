"""Our official rule against the official package's own."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.judge import official
from harness.schema.settings import Settings

SPECIAL = [0.0, -0.0, 1e-8, 0.01, 0.5, 1.0, -1.0, 100.0, 3e38, -3e38, math.inf, -math.inf, math.nan]
DTYPES = [
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.int32,
    torch.int64,
    torch.bool,
]


@st.composite
def comparisons(draw):
    """Pairs that sit on, and one float32 step either side of, each tolerance."""
    atol, rtol = draw(st.sampled_from([(0.01, 0.01), (1.0, 0.3), (1e-6, 0.5)]))
    values = st.sampled_from(SPECIAL) | st.floats(width=32)
    expected = torch.tensor(draw(st.lists(values, max_size=10)), dtype=torch.float32)
    actual = expected.clone()
    for i, x in enumerate(expected):
        near = draw(
            st.sampled_from(
                [x, x + atol, x - atol, x * (1 + rtol), x * (1 - rtol), torch.tensor(draw(values))]
            )
        )
        actual[i] = near.nextafter(near + draw(st.sampled_from([0.0, math.inf, -math.inf])))
    dtype = draw(st.sampled_from([torch.float32] * 4 + DTYPES))
    ratio = draw(st.sampled_from([1.0, 0.95, 0.9, 0.7, 0.5]))
    return actual.to(dtype), expected.to(dtype), Settings(atol=atol, rtol=rtol, matched_ratio=ratio)


def test_equal_to_flashinfer_bench():
    bench = pytest.importorskip("flashinfer_bench.bench")
    from flashinfer_bench.bench.utils import compute_error_stats

    @settings(max_examples=600, derandomize=True, deadline=None, database=None)
    @given(comparisons())
    def agree(comparison):
        actual, expected, ours = comparison
        config = bench.BenchmarkConfig(
            atol=ours.atol, rtol=ours.rtol, required_matched_ratio=ours.matched_ratio
        )
        errors = official.measure_errors(actual, expected, ours)
        failed = official.from_errors(errors, ours).status != "PASSED"
        found = (errors.max_absolute, errors.max_relative, failed, errors.matched_ratio)
        assert repr(found) == repr(compute_error_stats(actual, expected, config))

    agree()


def test_slices_give_the_same_figures(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    actual, expected = torch.randn(2, 100, generator=generator)
    whole = official.measure_errors(actual, expected, Settings(atol=1.0))
    monkeypatch.setattr("harness.judge.tensors.SLICE_ELEMENTS", 7)
    assert official.measure_errors(actual, expected, Settings(atol=1.0)) == whole


@pytest.mark.parametrize(
    ("actual", "expected", "status", "error"),
    [
        ([-math.inf], [-math.inf], "INCORRECT_NUMERICAL", "inf"),
        ([math.nan, math.inf], [0, 0], "INCORRECT_NUMERICAL", "inf"),
        ([math.nan], [math.nan], "INCORRECT_NUMERICAL", "nan"),
        ([0], [math.inf], "PASSED", "inf"),
        ([5], [math.nan], "PASSED", "0.0"),
        ([], [], "PASSED", "0.0"),
    ],
)
def test_quirks(actual, expected, status, error):
    pair = ([torch.tensor(values, dtype=torch.float32)] for values in (actual, expected))
    verdict = official.judge_outputs(*pair, Settings())
    assert (verdict.status, repr(verdict.max_absolute)) == (status, error)


def test_a_later_wrong_shape_outranks_an_earlier_wrong_value():
    ones = torch.ones(2)
    assert official.judge_outputs([ones * 2, ones[:1]], [ones, ones], Settings()).status == "INCORRECT_SHAPE"
    assert official.judge_outputs([ones * 2, ones], [ones, ones], Settings()).status == "INCORRECT_NUMERICAL"
