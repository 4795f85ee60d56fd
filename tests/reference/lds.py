import numpy as np
from scipy.linalg import block_diag


def at(field, t, rank):
    return 0 if field is None else field[t] if field.ndim > rank else field


def moved(model, mean, controls, t):
    push = 0 if controls is None else at(model.control, t, 2) @ controls[t]
    return at(model.transition, t, 2) @ mean + at(model.transition_offset, t, 1) + push


def kalman_filter(model, observations, controls=None):
    """Filtered means and covariances, and the log-likelihood."""
    mean, cov, means, covs, total = model.initial_mean, model.initial_cov, [], [], 0.0
    for t, y in enumerate(observations):
        if t > 0:
            transition = at(model.transition, t - 1, 2)
            mean = moved(model, mean, controls, t - 1)
            cov = transition @ cov @ transition.T + at(model.transition_cov, t - 1, 2)
        seen = ~np.isnan(y)
        emission = at(model.emission, t, 2)[seen]
        noise = at(model.emission_cov, t, 2)[np.ix_(seen, seen)]
        innovation = (y - at(model.emission_offset, t, 1))[seen] - emission @ mean
        spread = emission @ cov @ emission.T + noise
        gain = np.linalg.solve(spread, emission @ cov).T
        total -= innovation @ np.linalg.solve(spread, innovation) / 2
        total -= np.linalg.slogdet(2 * np.pi * spread)[1] / 2
        keep = np.eye(len(mean)) - gain @ emission
        mean, cov = mean + gain @ innovation, keep @ cov @ keep.T + gain @ noise @ gain.T
        means.append(mean)
        covs.append(cov)
    return np.array(means), np.array(covs), total


def joint_posterior(model, observations, controls=None):
    """The means [T, n] and covariances [T, n, T, n] of all states, from one large Gaussian."""
    (length, m), n = observations.shape, len(model.initial_mean)
    means, loads = np.zeros((length, n)), np.zeros((length, n, length, n))
    sources = [model.initial_cov] + [at(model.transition_cov, t, 2) for t in range(length - 1)]
    means[0] = model.initial_mean
    for t in range(length):
        if t > 0:
            means[t] = moved(model, means[t - 1], controls, t - 1)
            loads[t] = np.tensordot(at(model.transition, t - 1, 2), loads[t - 1], 1)
        loads[t, :, t] = np.eye(n)
    loads = loads.reshape(length * n, -1)
    cov = loads @ block_diag(*sources) @ loads.T

    seen = ~np.isnan(observations).ravel()
    emission = block_diag(*(at(model.emission, t, 2) for t in range(length)))[seen]
    noise = block_diag(*(at(model.emission_cov, t, 2) for t in range(length)))[np.ix_(seen, seen)]
    offsets = np.zeros((length, m)) + (
        0 if model.emission_offset is None else model.emission_offset
    )
    innovation = (observations - offsets).ravel()[seen] - emission @ means.ravel()
    gain = np.linalg.solve(emission @ cov @ emission.T + noise, emission @ cov).T
    keep = np.eye(length * n) - gain @ emission
    cov = keep @ cov @ keep.T + gain @ noise @ gain.T
    return means + (gain @ innovation).reshape(length, n), cov.reshape(length, n, length, n)


def rts_smoother(model, observations, controls=None):
    """Smoothed means and covariances, and the log-likelihood. Predictions must not be singular."""
    means, covs, total = kalman_filter(model, observations, controls)
    for t in reversed(range(len(means) - 1)):
        transition, noise = at(model.transition, t, 2), at(model.transition_cov, t, 2)
        gain = np.linalg.solve(transition @ covs[t] @ transition.T + noise, transition @ covs[t]).T
        means[t] += gain @ (means[t + 1] - moved(model, means[t], controls, t))
        keep = np.eye(len(gain)) - gain @ transition
        covs[t] = keep @ covs[t] @ keep.T + gain @ (noise + covs[t + 1]) @ gain.T
    return means, covs, total


def em_step(model, sequences, controls):
    """One textbook iteration on every field, for sequences whose rows are whole or all missing."""

    def regress(pairs, size):
        """Each pair is the mean and covariance of (outputs, inputs)."""
        gram = sum(np.outer(mean, mean) + cov for mean, cov in pairs)
        factors = np.linalg.solve(gram[size:, size:], gram[size:, :size]).T
        return factors, (gram[:size, :size] - factors @ gram[size:, :size]) / len(pairs)

    (m, n), starts, moves, readings = model.emission.shape, [], [], []
    for y, u in zip(sequences, controls, strict=True):
        means, covs = joint_posterior(model, y, u)
        starts.append((np.r_[means[0], 1], block_diag(covs[0, :, 0], 0)))
        for t in range(len(y)):
            if t > 0:
                pair = covs[[t, t - 1]][:, :, [t, t - 1]].reshape(2 * n, 2 * n)
                moves.append((np.r_[means[t], means[t - 1], 1, u[t - 1]], np.pad(pair, (0, 2))))
            if not np.isnan(y[t]).any():
                readings.append((np.r_[y[t], means[t], 1], np.pad(covs[t, :, t], (m, 1))))
    (start, start_cov), (move, move_cov) = regress(starts, n), regress(moves, n)
    sensor, sensor_cov = regress(readings, m)
    fields = start[:, 0], start_cov, move[:, :n], move_cov, sensor[:, :n], sensor_cov
    return *fields, move[:, n + 1 :], move[:, n], sensor[:, n]
