import numpy as np
import pytest

from probjax import rl
from tests.support import assert_close


@pytest.fixture
def rlax():
    return pytest.importorskip("rlax")


def random_steps(length):
    rng = np.random.default_rng(length)
    discounts = 0.97 * (rng.random(length) > 0.1)
    return rng.normal(size=length), discounts, rng.normal(size=length + 1), rng.random(length)


@pytest.mark.parametrize("length", [1, 30, 5001])
def test_both_equal_rlax(rlax, length):
    rewards, discounts, values, decays = random_steps(length)
    for decay in 0.0, 0.8, 1.0, decays:
        want = rlax.lambda_returns(rewards, discounts, values[1:], decay)
        assert_close(rl.lambda_returns(rewards, discounts, values[1:], decay), want, 1e-6)
        want = rlax.truncated_generalized_advantage_estimation(rewards, discounts, decay, values)
        assert_close(rl.gae(rewards, discounts, decay, values), want, 1e-6)


def test_a_cut_splits_the_run_and_takes_its_own_next_value(rlax):
    rewards, _, values, ahead = random_steps(30)
    cut = np.arange(30) == 11
    parts = [
        rlax.lambda_returns(r, 0.9 + 0 * r, v, 0.7)
        for r, v in zip(*(np.split(x, [12]) for x in (rewards, ahead)), strict=True)
    ]
    assert_close(rl.lambda_returns(rewards, 0.9, ahead, 0.7, truncated=cut), np.hstack(parts), 1e-6)
    ahead = np.where(cut, ahead, values[1:])
    returns = rl.lambda_returns(rewards, 0.9, ahead, 0.7, truncated=cut)
    advantages = rl.gae(rewards, 0.9, 0.7, values[:-1], next_values=ahead, truncated=cut)
    assert_close(advantages, returns - values[:-1], 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rl.gae([1, 2], 0.9, 0.5, [1, 2]), r"values has shape \(2,\).*T \+ 1"),
        (lambda: rl.gae([1], 0.9, 0.5, [1, 2], truncated=[True]), "truncated needs next_values"),
        (lambda: rl.lambda_returns([1], 1.5, [1]), "discounts must be from -1 to 1"),
        (lambda: rl.lambda_returns([np.nan], 1, [1]), "rewards must be finite"),
        (lambda: rl.lambda_returns([[1]], 1, [1]), r"rewards has shape \(1, 1\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
