"""The comparisons that the other tests rely on reject wrong answers."""

import judge
import pytest
import torch
import torch.nn.functional as T
from judge import FLOATS, assert_near, check, leaf

FACTORS = {"zeroed": 0.0, "negated": -1.0, "larger": 1.1, "smaller": 0.9}
CASES = {
    "wide softmax": (lambda x: x.softmax(-1), lambda dtype: [leaf(2, 5000, dtype=dtype)]),
    "dense": (T.linear, lambda dtype: [leaf(n, 500, dtype=dtype) for n in (40, 9)]),
    "head": (
        judge.dense_cross_entropy,
        lambda dtype: [*[leaf(n, 9, dtype=dtype, scale=0.5) for n in (60, 900)], torch.arange(60)],
    ),
}


@pytest.mark.parametrize("factor", FACTORS.values(), ids=FACTORS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_wrong_values_and_gradients_fail(case, dtype, factor):
    oracle, make_args = CASES[case]

    def check_scaled(value, slope):
        def ours(x, *rest):
            x = x.double()
            x = x.detach() + slope * (x - x.detach())
            y = oracle(x, *[t.double() if t.is_floating_point() else t for t in rest])
            return (y + (value - 1) * y.detach()).to(dtype)

        check(ours, oracle, *make_args(dtype), roundings=3, cancels=True)

    check_scaled(1, 1)
    for factors in (factor, 1), (1, factor):
        with pytest.raises(AssertionError, match="not close"):
            check_scaled(*factors)


def test_a_tolerance_that_accepts_wrong_answers_is_refused():
    with pytest.raises(AssertionError, match="a wrong answer would pass"):
        assert_near(torch.ones(3).bfloat16(), torch.ones(3).double(), roundings=14)


def test_terms_that_cancel_excuse_their_own_rounding_and_no_more():
    x = torch.tensor([1e4, 1e-4, -1e4])
    with pytest.raises(AssertionError, match="not close"):
        check(lambda x: x[0] + x[1] + x[2], torch.sum, x)
    check(lambda x: x[0] + x[1] + x[2], torch.sum, x, cancels=True)
    with pytest.raises(AssertionError, match="not close"):
        check(lambda x: x.sum() + 0.1, torch.sum, x, cancels=True)
