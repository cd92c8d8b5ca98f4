import pytest
import torch

from harness.judge.patterns import Difference, Trials, find_patterns
from harness.judge.strict import Layout
from harness.schema.settings import Settings

AXES = ("tokens", "heads", "size")


def reference(x, w):
    return x * w


def patterns(solution, tokens=70, boundaries=(), dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    inputs = {
        "x": torch.randn(tokens, 6, 32, generator=generator),
        "w": torch.rand(32, generator=generator) + 1,
    }

    def run(function):
        return lambda given: {"y": function(**given).to(dtype)}

    actual, expected = (run(function)(inputs)["y"] for function in (solution, reference))
    wrong = Difference(Layout("y", 1), actual, expected, Settings(), AXES, ["tokens"], boundaries)
    wrong.error_map()
    return find_patterns([wrong], Trials(inputs, run(solution), run(reference), generator))


def spoilt(where, change=lambda y: y * 0.5):
    def solution(x, w):
        y = x * w
        y[where] = change(y[where])
        return y

    return solution


@pytest.mark.parametrize(
    ("solution", "code", "said"),
    [
        (lambda x, w: -x * w, "scaled", "a sign"),
        (lambda x, w: x * w * 1.03, "scaled", "1.03 times"),
        (lambda x, w: x * w / 32**0.5, "scaled", "1 / sqrt(size)"),
        (lambda x, w: x * w + 0.25, "offset", "+0.25"),
        (lambda x, w: x * w - 100, "offset", "-100"),
        (lambda x, w: (x * w).roll(1, 1), "permuted", "heads: 0 holds 5, 1 holds 0"),
        (lambda x, w: (x * w).flip(2), "permuted", "size: 0 holds 31"),
        (lambda x, w: (x * w).permute(2, 0, 1).reshape(x.shape), "permuted", "[size, tokens, heads]"),
        (spoilt(slice(64, None)), "tail", "(64 to 69)"),
        (spoilt(slice(64, None), lambda y: y * torch.nan), "tail", "not finite"),
        (spoilt(slice(32, None)), "after-boundary", "the first 32 along tokens"),
        (spoilt(slice(48, None), torch.zeros_like), "after-boundary", "wrong: zero"),
        (spoilt((slice(None), 4)), "one-slice", "only heads 4"),
        (spoilt((9, 2)), "one-slice", "only tokens 9, heads 2"),
        (spoilt(69), "one-slice", "only tokens 69"),
        (lambda x, w: x, "ignores-input", "with w,"),
        (lambda x, w: (x * w).to(torch.float8_e4m3fn), "precision", "noise"),
    ],
)
def test_a_pattern_is_named(solution, code, said):
    (found,) = patterns(solution)
    assert (found.code, found.output) == (code, "y") and said in found.message


@pytest.mark.parametrize(
    "solution",
    [
        lambda x, w: torch.zeros_like(x),
        lambda x, w: x * w * torch.nan,
        lambda x, w: x * w * 2 + 1,
        lambda x, w: x + w,
        lambda x, w: x * w + 0.03 * x.square(),  # as small as rounding to fp8
        lambda x, w: x * w * (1 + torch.arange(70.0)[:, None, None] / 500),  # drift has no boundary
        lambda x, w: x * w * 1.5 ** torch.arange(6.0)[:, None],
        spoilt((3, 3, 3), lambda y: y + 9),
        spoilt([5, 40]),
        spoilt(slice(37, None)),
        spoilt(slice(None, 32)),
    ],
)
def test_anything_else_has_none(solution):
    assert patterns(solution) == []


def test_a_factor_that_depends_on_the_values_is_not_constant():
    assert patterns(lambda x, w: x * w / x.abs().sum(), tokens=1) == []


@pytest.mark.parametrize(
    ("wrong", "code"),
    [
        ([*range(16, 21), *range(53, 70)], "after-boundary"),
        ([*range(16, 21), *range(69, 70)], "tail"),
        (list(range(21, 70)), "after-boundary"),
    ],
)
def test_tiles_are_counted_from_the_start_of_each_sequence(wrong, code):
    assert [p.code for p in patterns(spoilt(wrong), boundaries=[21, 37])] == [code]


def test_a_tail_that_is_also_all_after_the_first_chunk_asks_for_another_size():
    assert patterns(spoilt(slice(64, None)))[0].unless_at == ("tokens", 256)
    assert patterns(spoilt(slice(96, None)), tokens=100)[0].unless_at is None


def test_integers_are_right_or_wrong():
    (found,) = patterns(spoilt(7, lambda y: y + 2), dtype=torch.int32)
    assert found.message == "only tokens 7 is wrong"
