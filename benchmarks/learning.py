"""What the agents learn at their default settings, and how soon from a cold start."""

import importlib.util
import statistics
import time

import jax
import numpy as np
import optax  # noqa: F401  (Both libraries need it, so its import is timed for neither.)

import probjax as pj
from benchmarks.rl import rejax_ppo

CART, PENDULUM, SEEDS, SOLVED = pj.envs.CartPole(), pj.envs.Pendulum(), range(5), 475
TASKS = [
    (pj.rl.ppo, CART, 150_000, SOLVED),
    (pj.rl.dqn, CART, 300_000, SOLVED),
    (pj.rl.actor_critic, CART, 500_000, SOLVED),
    (pj.rl.reinforce, CART, 1_000_000, SOLVED),
    (pj.rl.ppo, PENDULUM, 300_000, -200),
    (pj.rl.pathwise, PENDULUM, 300_000, -200),
]
# The settings that rejax publishes for CartPole. With its defaults it does not solve it.
REJAX = {"num_envs": 5, "num_steps": 100, "num_epochs": 5, "num_minibatches": 5}
REJAX |= {"learning_rate": 7.5e-4, "max_grad_norm": 0.5}
BUDGETS = 20_000, 40_000, 70_000, 100_000, 150_000


def score(env, policy):
    return float(pj.rl.evaluate(jax.random.key(99), env, policy, 200).mean())


def timed(function, *arguments):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, result


def scores():
    """Returns whether all targets were met."""
    print("| agent | task | steps | median | worst | target | a run | first run |")
    print("|---|---|---|---|---|---|---|---|")
    met = []
    for agent, env, num_steps, target in TASKS:
        runs = [timed(agent, jax.random.key(seed), env, num_steps) for seed in SEEDS]
        seconds, found = [t for t, _ in runs], [score(env, run.policy) for _, run in runs]
        met.append(statistics.median(found) >= target)
        print(
            f"| `{agent.__name__}` | {type(env).__name__} | {num_steps:,} "
            f"| {statistics.median(found):.0f} | {min(found):.0f} | {target} "
            f"| {min(seconds):.2f} s | {seconds[0]:.1f} s |",
            flush=True,
        )
    return all(met)


def ours(num_steps):
    return lambda key: pj.rl.ppo(key, CART, num_steps), lambda run: run.policy


def theirs(num_steps):
    agent, train = rejax_ppo(num_steps, **REJAX)

    def policy_of(result):
        return lambda key, x: agent.actor.apply(result[0], x[None], key, method="act")[0]

    return jax.jit(train), policy_of


def least_budget(contender):
    """The fewest steps after which the median seed has solved CartPole, or else the most."""
    for num_steps in BUDGETS:
        train, policy_of = contender(num_steps)
        found = statistics.median(score(CART, policy_of(train(jax.random.key(s)))) for s in SEEDS)
        if found >= SOLVED:
            break
    return num_steps, found


def cold_starts(contenders):
    """Tracing, compiling and running, in interleaved rounds, with JAX's caches emptied."""
    budgets = {name: least_budget(contender) for name, contender in contenders.items()}
    times = {name: [] for name in contenders}
    for _ in range(3):
        for name, contender in contenders.items():
            train, key = contender(budgets[name][0])[0], jax.random.key(0)
            jax.clear_caches()
            times[name].append(timed(train, key)[0])
    for name, (num_steps, found) in budgets.items():
        print(f"{name}: {min(times[name]):.2f} s from cold, for {found:.0f} in {num_steps:,} steps")


def sweep():
    def train(key, step_size):
        return pj.rl.ppo(key, CART, 150_000, step_size=step_size)

    members = jax.random.split(jax.random.key(0), 300), np.geomspace(1e-4, 1e-2, 300)
    jax.clear_caches()
    seconds, _ = timed(lambda: jax.jit(jax.vmap(train)).lower(*members).compile())
    print(f"300 PPO runs compile in {seconds:.1f} s")


if __name__ == "__main__":
    all_met = scores()
    cold_starts(
        {"probjax": ours} | ({"rejax": theirs} if importlib.util.find_spec("rejax") else {})
    )
    sweep()
    raise SystemExit(not all_met)
