"""The peak memory of mixture EM with K = 64 and D = 8, as the operating system sees it."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import probjax as pj

SIZE, DIMENSION, BATCH = 64, 8, 10**6
CENTRES = np.float32(2 * np.random.default_rng(0).normal(size=(SIZE, DIMENSION)))
STEPS = {"max_iters": 2, "tol": 0}


def start():
    covs = np.tile(np.eye(DIMENSION), (SIZE, 1, 1))
    return pj.gmm.GMM(np.full(SIZE, 1 / SIZE), CENTRES + 0.3, covs)


def batches(number):
    for seed in range(number):
        rng = np.random.default_rng(seed)
        noise = rng.standard_normal((BATCH, DIMENSION), np.float32)
        yield CENTRES[rng.integers(SIZE, size=BATCH)] + noise


def peak_megabytes():
    """Linux counts it in kibibytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def in_memory():
    x = np.concatenate(list(batches(4)))
    run = jax.jit(lambda model, x: pj.gmm.em(model, x, **STEPS)).lower(start(), x).compile()
    scratch = run.memory_analysis().temp_size_in_bytes
    run(start(), x).log_likelihood.block_until_ready()
    share = f"{scratch / x.nbytes:.2f} times the data's {x.nbytes / 1e6:.0f} MB"
    return f"em, 4M points: scratch space of {share}; the process took {peak_megabytes():.0f} MB"


def streamed():
    began = time.perf_counter()
    fit = pj.gmm.em_batches(start(), lambda: batches(100), **STEPS)
    seconds = (time.perf_counter() - began) / len(fit.history)
    error = np.abs(fit.model.means - CENTRES).max()
    return (
        f"em_batches, 100M points: the process took {peak_megabytes():.0f} MB; a pass took "
        f"{seconds:.0f} s, drawing included; the means are within {error:.3f}"
    )


if __name__ == "__main__":
    for job in in_memory, streamed:
        # A peak is never forgotten, so each has a new process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(job).result())
