import numpy as np


def kalman_filter(model, observations, controls=None):
    """Filtered means and covariances, and the log-likelihood."""

    def at(field, t, rank):
        return 0 if field is None else field[t] if field.ndim > rank else field

    mean, cov, means, covs, total = model.initial_mean, model.initial_cov, [], [], 0.0
    for t, y in enumerate(observations):
        if t > 0:
            transition = at(model.transition, t - 1, 2)
            mean = transition @ mean + at(model.transition_offset, t - 1, 1)
            if controls is not None:
                mean = mean + at(model.control, t - 1, 2) @ controls[t - 1]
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
