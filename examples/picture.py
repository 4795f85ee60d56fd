"""Learn a mixture, track through a gap and plan on a grid: the README's picture."""

import sys

import jax
import numpy as np
from matplotlib.figure import Figure

import probjax as pj

ROOM = """
. . . . # . +
. # # . # . .
. . . . . . -
# . # # . # .
. . . - . . .
. # . . . # .
"""


def main(path: str = "overview.png") -> None:
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    left, middle, right = figure.subplots(1, 3)

    covs = [[[1, 0.7], [0.7, 1]], [[0.4, 0], [0, 1.5]], [[1.5, -0.7], [-0.7, 0.8]]]
    source = pj.gmm.GMM([0.4, 0.3, 0.3], [[-3, 0], [1, 3], [3, -2]], covs)
    _, points = pj.gmm.sample(jax.random.key(0), source, 600)
    pj.plot.mixture(pj.gmm.fit(jax.random.key(1), points, 3), points, ax=left)
    left.set_title("Learn: a mixture, by EM")

    cart = pj.lds.LDS([0, 0], np.eye(2), [[1, 1], [0, 0.9]], np.diag([0.01, 0.1]), [1, 0], 4)
    states, readings = map(np.array, pj.lds.sample(jax.random.key(2), cart, 100))
    readings[45:68] = np.nan
    pj.plot.track(pj.lds.smooth(cart, readings), readings, truth=states, ax=middle)
    middle.set_title("Believe: a track, through a gap")
    middle.legend(frameon=False)

    pj.plot.grid(ROOM, pj.mdp.solve(pj.problems.grid_world(ROOM)), numbers=False, ax=right)
    right.set_title("Decide: a policy, on a slippery floor")

    figure.savefig(path, dpi=110)
    print(f"the picture is in {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
