import math

import pytest
import torch

from harness.judge import tensors
from harness.judge.strict import Layout, check_output, row_errors
from harness.schema.settings import Settings

TOKENS = Layout("y", 1)


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def found(actual, expected, layout=TOKENS, **settings):
    return [finding.code for finding in check_output(layout, actual, expected, Settings(**settings)).findings]


@pytest.mark.parametrize(
    ("actual", "expected", "codes"),
    [
        (-math.inf, -math.inf, []),
        (math.inf, math.inf, []),
        (math.inf, -math.inf, ["non-finite"]),
        (0.0, math.inf, ["non-finite"]),
        (0.0, math.nan, ["non-finite"]),
        (math.nan, 0.0, ["non-finite"]),
    ],
)
def test_non_finite_values_must_match_whatever_the_ratio(actual, expected, codes):
    x, y = normal(8, 64), normal(8, 64)
    x[1, 2], y[1, 2] = actual, expected
    assert found(x, y, matched_ratio=0.5) == codes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_no_tolerance_is_wide_enough_for_poison_or_an_infinity(dtype):
    expected = normal(8, 64).to(dtype)
    unwritten, infinite = expected.clone(), expected.clone()
    tensors.poison(unwritten[3, 5])
    infinite[3, 5] = math.inf
    assert found(unwritten, expected, atol=math.inf) == ["unwritten"]
    assert found(infinite, expected, atol=math.inf) == ["non-finite"]


def test_values_whose_sum_overflows_are_finite():
    large = torch.full((8, 64), 6e4, dtype=torch.float16)
    assert tensors.all_finite(large)
    assert found(large.clone(), large) == []
    large[0, :2] = torch.tensor([math.inf, -math.inf])
    assert not tensors.all_finite(large)


def test_one_small_wrong_token_among_large_ones():
    expected = normal(100, 64)
    expected[40] *= 2e-3
    actual = expected.clone()
    actual[40] = 0
    (finding,) = check_output(TOKENS, actual, expected, Settings()).findings
    assert (finding.code, finding.token) == ("token-error", 40)


def test_a_wrong_state_names_its_sequence_and_head():
    expected = normal(3, 4, 8, 8) * 1e-3
    actual = expected.clone()
    actual[2, 1] *= 1.03
    (finding,) = check_output(Layout("state", 2, states=True), actual, expected, Settings()).findings
    assert (finding.code, finding.token, finding.element[:2]) == ("state-error", None, [2, 1])
    assert "sequence 2 head 1" in finding.message


def test_rounding_noise_on_rows_that_should_be_zero_passes():
    expected = normal(8, 64)
    expected[3] = 0
    assert found(expected + 1e-7, expected) == []
    assert found(expected + 1e-3, expected) == ["token-error"]


def test_a_typical_row_is_found_where_few_of_many_are_not_zero():
    expected = torch.zeros(100_000, 1)
    expected[[5, 50_001, 99_998]] = 2.0
    assert row_errors(expected + 1e-3, expected, floor=1.0).max().item() == pytest.approx(5e-4, rel=1e-3)


def test_scalars_near_zero_are_measured_against_typical_ones():
    expected = normal(1000)
    assert found(expected + 1e-3, expected) == []


def test_integers_must_be_exact():
    expected = torch.tensor([[1 << 40, 1000]])
    assert found(expected.clone(), expected) == []
    assert found(expected + 1, expected) == ["mismatch"]


@pytest.mark.parametrize(
    "name",
    [
        "float32",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "int64",
        "int32",
        "int16",
        "int8",
        "bool",
    ],
)
def test_unwritten_memory_is_seen_in_every_dtype(name):
    expected = torch.ones(4, 64).to(tensors.torch_dtype(name))
    actual = expected.clone()
    assert found(actual, expected) == []
    tensors.poison(actual[2])
    (finding,) = check_output(TOKENS, actual, expected, Settings()).findings
    assert (finding.code, finding.token) == ("unwritten", 2)


def test_packed_float4_is_compared_by_value():
    expected = torch.full((2, 32), 0x21, dtype=torch.uint8)
    actual = expected.clone()
    actual[1, 3] = 0xA1
    pair = (x.view(torch.float4_e2m1fn_x2) for x in (actual, expected))
    finding = check_output(TOKENS, *pair, Settings()).findings[0]
    assert (finding.code, finding.element, finding.expected, finding.actual) == (
        "mismatch",
        [1, 3],
        1.0,
        -1.0,
    )


def test_slices_find_the_same_token(monkeypatch):
    expected = normal(50, 64)
    actual = expected.clone()
    actual[33, 5] += 3
    whole = check_output(TOKENS, actual, expected, Settings())
    monkeypatch.setattr(tensors, "SLICE_ELEMENTS", 200)
    assert check_output(TOKENS, actual, expected, Settings()) == whole
    assert whole.findings[0].element == [33, 5]
    monkeypatch.setattr(tensors, "SLICE_ELEMENTS", 20)  # less than a row
    narrow = check_output(TOKENS, actual, expected, Settings())
    assert narrow.findings == whole.findings and narrow.max_row_error == pytest.approx(whole.max_row_error)
