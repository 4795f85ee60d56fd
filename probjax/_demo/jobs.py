"""The demo's three jobs. Each prints its result beside the truth, and returns it for drawing."""

from typing import NamedTuple

import jax
import numpy as np

from probjax import gmm, lds, mdp, problems

WAREHOUSE = """
. . . . . . # . . +
. # # # . . # . # .
. . . # . . . . # .
# # . # . - - . . .
. . . . . . . . # .
. . # # - - # . . .
"""


class Clusters(NamedTuple):
    points: np.ndarray
    model: gmm.GMM


class Flight(NamedTuple):
    states: np.ndarray
    readings: np.ndarray
    track: lds.Filtered


class Route(NamedTuple):
    plan: mdp.Solution
    path: list[tuple[int, int]]


def fit_mixture() -> Clusters:
    covs = [[[1, 0.6], [0.6, 1]], [[0.5, 0], [0, 2]], [[1.5, -0.7], [-0.7, 0.8]]]
    truth = gmm.GMM(*map(jax.numpy.array, ([0.5, 0.3, 0.2], [[-3.0, 0], [1, 3], [4, -2]], covs)))
    _, points = gmm.sample(jax.random.key(0), truth, 3000)
    fit = gmm.fit(jax.random.key(1), points, 3)

    print(f"1. A mixture of three Gaussians, learned from {len(points)} points\n")
    print("   weight   true          mean            true mean")
    weights, means = np.asarray(fit.model.weights), np.asarray(fit.model.means)
    true_weights, true_means = np.asarray(truth.weights), np.asarray(truth.means)
    for true, found in enumerate(np.argsort(means[:, 0])):
        places = (f"({x:5.2f}, {y:5.2f})" for x, y in (means[found], true_means[true]))
        print(f"   {weights[found]:6.3f}  {true_weights[true]:5.3f}    {'    '.join(places)}")
    print()
    return Clusters(np.asarray(points), fit.model)


def track_missile() -> Flight:
    radar = problems.radar()
    states, readings = map(np.array, lds.sample(jax.random.key(2), radar, 220))
    readings[np.random.default_rng(3).random(readings.shape) < 0.15] = np.nan
    readings[120:150] = np.nan
    track = lds.filter(radar, jax.numpy.asarray(readings))
    means, covs = np.asarray(track.means), np.asarray(track.covs)

    lost = np.isnan(readings).mean()
    print(f"2. A missile, tracked through radar noise with {lost:.0%} of the readings lost\n")
    print("   at the last step     estimate        true")
    for i, name in enumerate(["range (m)", "height (m)", "range rate (m/s)", "climb rate (m/s)"]):
        deviation = covs[-1, i, i] ** 0.5
        print(f"   {name:16}  {means[-1, i]:6.0f} +- {deviation:2.0f}  {states[-1, i]:9.0f}")
    raw, filtered = (np.nanmean((x - states[:, :2]) ** 2) ** 0.5 for x in (readings, means[:, :2]))
    print(f"   RMS position error: {filtered:.0f} m, against {raw:.0f} m for the radar alone\n")
    return Flight(states, readings, track)


def plan_route() -> Route:
    model = problems.grid_world(WAREHOUSE, step_reward=-0.02)
    plan = mdp.solve(model)
    assert isinstance(model.transitions, mdp.Sparse)
    successors, policy = np.asarray(model.transitions.next_states), np.asarray(plan.policy)
    cells = np.array([row.split() for row in WAREHOUSE.strip().splitlines()])
    places = [(int(row), int(column)) for row, column in np.argwhere(cells != "#")]

    start = state = places.index((len(cells) - 1, 0))
    picture, path = cells.copy(), [places[start]]
    while picture[places[state]] == ".":
        picture[places[state]] = "^>v<"[policy[state]]
        state = successors[state, policy[state], 0]
        path.append(places[state])

    # The truth: textbook value iteration in float64, run far past convergence.
    probs, truth = np.asarray(model.transitions.probs, float), np.zeros(len(policy))
    probs /= probs.sum(-1, keepdims=True)
    for _ in range(2000):
        truth = np.asarray(model.rewards) + (probs * truth[successors]).sum(-1).max(1)

    values = np.asarray(plan.values)
    print("3. A robot's route over a slippery floor, to + and away from -\n")
    print("\n".join(f"   {' '.join(row)}" for row in picture))
    print(f"\n   value of the start: {values[start]:.6f}, true {truth[start]:.6f}")
    error = np.abs(values - truth).max()
    print(f"   largest error: {error:.1e}, promised at most {float(plan.error_bound):.1e}\n")
    return Route(plan, path)
