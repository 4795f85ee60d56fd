import numpy as np
import pytest

from probjax import mdp
from probjax.problems import chain, corner_grid, double_loop, flag_maze, river_swim


@pytest.mark.parametrize(
    ("build", "steps", "total", "value"),
    [
        (chain, 1000, 3665.832, 61.379482),
        (double_loop, 1000, 400, 7.201040),
        (lambda: corner_grid(5), 1000, 92.099, 1.438634),
        (lambda: corner_grid(10), 2000, 86.896, 0.478808),
        (flag_maze, 20_000, 1825.957, 0.781119),
    ],
    ids=["chain", "loop", "grid5", "grid10", "maze"],
)
def test_the_problems_have_their_known_values(build, steps, total, value):
    model = build()
    assert mdp.solve(model).values[0] == pytest.approx(value, rel=1e-5)
    best = mdp.solve_finite(model.replace(discount=1), steps).values[0]
    assert best == pytest.approx(total, rel=1e-5)


def test_river_swim_has_its_known_values():
    model = river_swim(discount=1)
    assert mdp.solve_finite(model, 20).values[0] == pytest.approx(3.397264, rel=1e-5)
    np.testing.assert_allclose(mdp.solve_average(model).gain, 0.428622, 1e-5)


def test_a_maze_starts_in_state_zero_wherever_its_start_is_drawn():
    model = flag_maze("F . S G", slip=0, discount=1)
    totals = [float(mdp.solve_finite(model, steps).values[0]) for steps in (5, 6, 12)]
    assert totals == [0, 1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [("S S G", "2 S and 1 G"), ("S .", "1 S and 0 G"), ("SG" + 40 * "F", "40 flags")],
)
def test_a_bad_maze_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        flag_maze(text)


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="slip must be from 0 to 1"):
        corner_grid(3, slip=-1)
    with pytest.raises(ValueError, match="large_reward must be finite"):
        chain(large_reward=np.inf)
