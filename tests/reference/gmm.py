import numpy as np


def full_covs(model):
    covs, size = model.covs, model.means.shape[1]
    return covs if covs.ndim == 3 else covs.reshape(len(covs), -1, 1) * np.eye(size)


def log_joint(model, x):
    result = np.zeros((len(x), len(model.weights)))
    for k, cov in enumerate(full_covs(model)):
        for i, row in enumerate(x):
            seen = ~np.isnan(row)
            deviation, block = (row - model.means[k])[seen], cov[np.ix_(seen, seen)]
            distance = deviation @ np.linalg.solve(block, deviation)
            result[i, k] = -(distance + np.linalg.slogdet(2 * np.pi * block)[1]) / 2
    return result + np.log(model.weights)


def log_prob(model, x):
    return np.logaddexp.reduce(log_joint(model, x), axis=1)


def posterior(model, x):
    return np.exp(log_joint(model, x) - log_prob(model, x)[:, None])


def em_step(model, x, weights, labels):
    """New weights, means and full covariances."""
    shares = posterior(model, x)
    shares[labels >= 0] = np.eye(len(model.weights))[labels[labels >= 0]]
    shares *= weights[:, None]
    means, covs = [], []
    for mean, cov, share in zip(model.means, full_covs(model), shares.T, strict=True):
        filled, scatter = x.copy(), np.zeros_like(cov)
        for i, row in enumerate(x):
            seen = ~np.isnan(row)
            gain = np.linalg.solve(cov[np.ix_(seen, seen)], cov[seen]).T
            filled[i] = mean + gain @ (row - mean)[seen]
            scatter += share[i] * (cov - gain @ cov[seen])
        means.append(np.average(filled, axis=0, weights=share))
        covs.append(np.cov(filled.T, aweights=share, bias=True) + scatter / share.sum())
    return shares.sum(0) / shares.sum(), np.array(means), np.array(covs)
