import jax
import numpy as np
import pytest

from probjax import lds, mdp, problems

WORLD = """
    . . . +
    . # . -
    . . . .
"""


def test_the_4x3_world_has_the_textbook_values_and_policy():
    plan = mdp.solve(problems.grid_world(WORLD))
    want = [0.811558, 0.867808, 0.917808, 1, 0.761558, 0.660274, -1]
    want += [0.705308, 0.655308, 0.611416, 0.387925, 0]
    np.testing.assert_allclose(plan.values, want, atol=1e-6)
    assert plan.error_bound < 1e-5
    assert "".join("^>v<"[plan.policy[i]] for i in (0, 1, 2, 4, 5, 7, 8, 9, 10)) == ">>>^^^<<<"
    discounted = mdp.solve(problems.grid_world(WORLD, discount=0.9))
    np.testing.assert_allclose(
        discounted.values[7:11], [0.296467, 0.253961, 0.344788, 0.129942], atol=1e-5
    )


def test_a_grids_parameters_can_be_differentiated():
    def value(step_reward):
        return mdp.solve(problems.grid_world("..+", slip=0, step_reward=step_reward)).values[0]

    assert jax.grad(value)(-0.1) == pytest.approx(2)


@pytest.mark.parametrize(
    ("text", "message"),
    [("..+\n..", "row 2 has 2 cells"), (".x+", "row 1 has 'x'"), ("", "no cell")],
)
def test_a_bad_map_is_explained(text, message):
    with pytest.raises(ValueError, match=message):
        problems.grid_world(text)


def test_the_radar_filters_errors_match_its_covariances():
    radar = problems.radar()

    def last_error(key):
        states, readings = lds.sample(key, radar, 60)
        belief = lds.filter(radar, readings).last
        error = belief.mean - states[-1]
        return error @ jax.numpy.linalg.solve(belief.cov, error)

    errors = jax.vmap(last_error)(jax.random.split(jax.random.key(0), 2000))
    assert errors.mean() == pytest.approx(4, abs=0.25)
