import numpy as np
import pytest
from matplotlib.quiver import Quiver
from numpy.testing import assert_allclose, assert_array_equal

import probjax as pj
from probjax import plot

MAP = "..+\n.#-"
VALUES = np.array([0.1, 0.2, 1, 0.3, -1, 0])


def arrows(ax):
    """Each arrow's cell, as (row, column), and its direction on the screen, as (right, up)."""
    [quiver] = [each for each in ax.collections if isinstance(each, Quiver)]
    tails, vectors = quiver.get_offsets(), np.stack([quiver.U, quiver.V], 1)
    moves = np.sign(ax.transData.transform(tails + vectors) - ax.transData.transform(tails))
    cells = np.round(tails + vectors / 2)[:, ::-1]
    return [(tuple(cell), tuple(move)) for cell, move in zip(cells, moves, strict=True)]


def shades(ax):
    return ax.images[-1].get_array().filled(np.nan)


def test_values_land_in_their_cells_and_only_free_cells_have_arrows(ax):
    solution = pj.mdp.Solution(VALUES, np.array([2, 3, 0, 0, 0, 0]), None, 0, 0, True)
    assert plot.grid(MAP, solution, ax=ax) is ax
    assert_array_equal(shades(ax), [[0.1, 0.2, 1], [0.3, np.nan, -1]])
    assert arrows(ax) == [((0, 0), (0, -1)), ((0, 1), (-1, 0)), ((1, 0), (0, 1))]
    assert {"+", "\N{MINUS SIGN}", "0.3"} < {text.get_text() for text in ax.texts}


def test_an_arrow_points_where_the_worlds_action_leads(ax):
    room = "...\n...\n..."
    successors = np.asarray(pj.problems.grid_world(room).transitions.next_states)
    for action in range(4):
        ax.clear()
        plot.grid(room, policy=np.where(np.arange(10) == 4, action, -1), ax=ax)
        row, column = divmod(successors[4, action, 0], 3)
        assert arrows(ax) == [((1, 1), (column - 1, 1 - row))]


def test_a_finite_soft_policy_shows_its_first_steps_probabilities(ax):
    probs = np.full((2, 2, 4), 0.25)
    probs[0, 0] = [0.69, 0.3, 0.005, 0.005]
    solution = pj.mdp.FiniteSolution(np.zeros(2), 0, np.zeros((2, 2), int), np.log(probs))
    plot.grid(".", solution, ax=ax)
    assert arrows(ax) == [((0, 0), (0, 1)), ((0, 0), (1, 0))]


def test_a_maze_is_numbered_from_its_start_with_a_layer_for_the_flags_held(ax):
    plot.grid("FS\n#G", values=np.arange(6), flags=1, numbers=False, ax=ax)
    assert_allclose(shades(ax), [[5, 3], [np.nan, 4]])


def test_a_map_alone_and_values_that_are_not_finite(ax):
    plot.grid(MAP, ax=ax)
    plot.grid(MAP, values=[-np.inf, np.nan, 1e30, 0, -1e30], ax=ax)
    assert ax.images[-1].get_clim() == (-1e30, 1e30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": [1, 2]}, "for 2 states, but text_map has 5 cells"),
        ({"values": VALUES[None]}, "values has shape"),
        ({"policy": [4] * 6}, "from 0 to 3"),
        ({"policy": np.ones((6, 4))}, "summing to 1"),
        ({"values": VALUES, "flags": 1}, "flags must"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        plot.grid(MAP, **options)
