"""Random control problems: a system in float64, a state cost and a control cost."""

import jax
import numpy as np

from tests.models import random_lds
from tests.support import as_numpy, random_cov


def random_control_problem(rng, n, m, k):
    """About half are unstable."""
    system = random_lds(rng, n, m, k)
    system = system.replace(transition=system.transition * rng.uniform(0.5, 1.6))
    return as_numpy(system), random_cov(rng, n), random_cov(rng, k)


def varying_control_problem(rng, length, n, m, k):
    steps = [random_control_problem(rng, n, m, k) for _ in range(length)]
    system, Q, R = jax.tree.map(lambda *entries: np.stack(entries), *steps)
    system = system.replace(initial_mean=system.initial_mean[0], initial_cov=system.initial_cov[0])
    return as_numpy(system), Q, R


def in_units(system, Q, R, s, y, u):
    """The same problem after the states, observations and controls are multiplied by these."""
    factors = [s, np.outer(s, s), np.outer(s, 1 / s), np.outer(s, s), np.outer(y, 1 / s)]
    factors += [np.outer(y, y), np.outer(s, 1 / u), s, y]
    fields = map(np.multiply, jax.tree.leaves(system), factors, strict=True)
    return type(system)(*fields), Q / np.outer(s, s), R / np.outer(u, u)
