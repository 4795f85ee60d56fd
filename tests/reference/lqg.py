import numpy as np
from scipy.linalg import block_diag, solve_discrete_are, solve_discrete_lyapunov

from tests.reference.lds import at


def regulator(system, Q, R):
    """The gain, offset and cost to go for ever. The offset holds the cheapest equilibrium."""
    A, B, (n, k) = system.transition, system.control, system.control.shape
    P = solve_discrete_are(A, B, Q, R)
    gain = np.linalg.solve(B.T @ P @ B + R, B.T @ P @ A)
    if system.transition_offset is None:
        return gain, np.zeros(k), P
    balance = np.hstack([np.eye(n) - A, -B])
    conditions = np.block([[block_diag(Q, R), balance.T], [balance, np.zeros((n, n))]])
    rest = np.linalg.solve(conditions, np.r_[np.zeros(n + k), system.transition_offset])
    return gain, rest[n : n + k] + gain @ rest[:n], P


def finite_regulator(system, Q, R, horizon, terminal):
    """The same for each step, from the textbook recursion on the state and a constant 1."""
    P, laws, costs = block_diag(terminal, 0), [], []
    for t in reversed(range(horizon)):
        A, B = block_diag(at(system.transition, t, 2), 1), at(system.control, t, 2)
        A[:-1, -1], B = at(system.transition_offset, t, 1), np.pad(B, ((0, 1), (0, 0)))
        law = np.linalg.solve(B.T @ P @ B + at(R, t, 2), B.T @ P @ A)
        loop = A - B @ law
        P = block_diag(at(Q, t, 2), 0) + law.T @ at(R, t, 2) @ law + loop.T @ P @ loop
        laws.append(law)
        costs.append(P[:-1, :-1])
    laws = np.array(laws[::-1])
    return laws[..., :-1], -laws[..., -1], np.array(costs[::-1])


def joint_step(system, gain, offset, Q, R, error_cov, t):
    """For z = (state, error of the predicted mean, sensor noise, 1): the matrix of the step's
    cost, and the map to the next state and error, before the process noise."""
    A, B, H = (at(x, t, 2) for x in (system.transition, system.control, system.emission))
    (m, n), drift = H.shape, at(system.transition_offset, t, 1)
    K = np.linalg.solve(H @ error_cov @ H.T + at(system.emission_cov, t, 2), H @ error_cov).T
    state, before, noise, one = np.split(np.eye(2 * n + m + 1), [n, 2 * n, 2 * n + m])
    error = before - K @ (H @ before + noise)
    control = offset[:, None] * one - gain @ (state - error)
    following = A @ state + B @ control + np.reshape(drift, (-1, 1)) * one
    return state.T @ Q @ state + control.T @ R @ control, np.vstack([following, A @ error])


def expected_cost(system, gain, offset, Q, R):
    F, W, H, V = system.transition, system.transition_cov, system.emission, system.emission_cov
    cost, move = joint_step(system, gain, offset, Q, R, solve_discrete_are(F.T, H.T, W, V), 0)
    loop, noise, drift = np.split(move, [len(move), -1], axis=1)
    cov = solve_discrete_lyapunov(loop, np.tile(W, (2, 2)) + noise @ V @ noise.T)
    mean = np.r_[np.linalg.solve(np.eye(len(loop)) - loop, drift[:, 0]), np.zeros(len(V)), 1]
    return mean @ cost @ mean + (cost * block_diag(cov, V, 0)).sum()


def finite_cost(system, gain, offset, Q, R, horizon, terminal):
    n, m, total = len(system.initial_mean), system.emission.shape[-2], 0
    mean, cov = np.r_[system.initial_mean, np.zeros(n)], np.tile(system.initial_cov, (2, 2))
    for t in range(horizon):
        now = at(gain, t, 2), at(offset, t, 1), at(Q, t, 2), at(R, t, 2)
        cost, move = joint_step(system, *now, cov[n:, n:], t)
        mean, cov = np.r_[mean, np.zeros(m), 1], block_diag(cov, at(system.emission_cov, t, 2), 0)
        total += mean @ cost @ mean + (cost * cov).sum()
        mean, cov = (
            move @ mean,
            move @ cov @ move.T + np.tile(at(system.transition_cov, t, 2), (2, 2)),
        )
    return (total + mean[:n] @ terminal @ mean[:n] + (terminal * cov[:n, :n]).sum()) / horizon
