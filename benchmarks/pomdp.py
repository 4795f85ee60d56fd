"""The default solve, beside the lower bound that SARSOP had reached after 30 seconds.

SARSOP is not run here. The folder holds the .pomdp files and its bounds, in bounds.json.
"""

import argparse
import json
import time
from pathlib import Path

import jax

import probjax as pj

NUM_STEPS, NUM_EPISODES = 200, 10_000


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments, **options))
    return time.perf_counter() - start, result


def report_row(path, known, num_keys):
    """Returns whether every key passed SARSOP's bound, and simulation agreed."""
    model, keys = pj.pomdp.read(path), [jax.random.key(seed) for seed in range(num_keys)]
    first_call, _ = timed(pj.pomdp.solve, keys[0], model)
    times, plans = zip(*(timed(pj.pomdp.solve, key, model) for key in keys), strict=True)
    worst = min(plans, key=lambda plan: plan.lower_bound)
    returns = pj.pomdp.simulate(keys[0], model, worst, NUM_STEPS, NUM_EPISODES)
    error = returns.std() / NUM_EPISODES**0.5
    row = [
        path.stem,
        f"{known['lower']:.3f}",
        f"{worst.lower_bound:.3f}",
        f"{returns.mean():.3f} ± {error:.3f}",
        f"{min(times):.1f} to {max(times):.1f} s",
        f"{known['cpu_seconds'] / max(times):.0f}x",
        f"{first_call:.1f} s",
    ]
    print(f"| {' | '.join(row)} |", flush=True)
    return known["lower"] <= worst.lower_bound <= returns.mean() + 4 * error


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pomdp", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--keys", type=int, default=8, help="solves of each file (default 8)")
    options = parser.parse_args()
    print("| file | SARSOP | worst lower bound | its simulation | time | ratio | first call |")
    print("|---|---|---|---|---|---|---|")
    files = json.loads((options.folder / "bounds.json").read_text())["files"]
    hard = {name: known for name, known in files.items() if "after_cpu_seconds" in known}
    passed = [report_row(options.folder / name, hard[name], options.keys) for name in hard]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    raise SystemExit(main())
