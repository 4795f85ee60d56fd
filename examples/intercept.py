"""Steer an interceptor onto a missile from noisy radar readings, to meet it after a minute."""

import jax
import numpy as np

from probjax import lqg, problems

DT, STEPS, BASE = 0.5, 120, np.array([40_000, 0, 0, 0])

# The state is the missile's less the interceptor's, and the control is the latter's acceleration.
missile = problems.radar(dt=DT, radar_std=50)
chase = missile.replace(
    initial_mean=missile.initial_mean - BASE, control=-np.kron([[DT**2 / 2], [DT]], np.eye(2))
)
fuel, miss = np.eye(2), 10 * np.diag([1, 1, 0, 0])
guided = lqg.solve(chase, 0 * miss, fuel, horizon=STEPS, terminal_cost=miss)


def fly(controller: lqg.Solution) -> lqg.Trajectory:
    keys = jax.random.split(jax.random.key(0), 1000)
    return jax.vmap(lambda key: lqg.simulate(key, chase, controller, STEPS))(keys)


# The baseline flies the average course, and never looks at the radar.
flights = fly(guided)
blind = guided.replace(gain=0 * guided.gain, offset=flights.controls.mean(0))

for label, runs in [("guided", flights), ("blind", fly(blind))]:
    distance = np.sqrt((runs.final_state[:, :2] ** 2).sum(1).mean())
    effort = np.linalg.norm(runs.controls, axis=2).max(1).mean() / 9.81
    print(f"{label:6} misses by {distance:4.0f} m (root mean square), pulling up to {effort:.1f} g")
