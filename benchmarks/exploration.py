"""What the Bayesian agents earn at their default settings, learning included."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import probjax as pj
from probjax.problems import chain, corner_grid, double_loop, elevator, flag_maze, river_swim

OTHER_MAZE = "F.#..G\n..#.#.\nS.....\n#.##.F"


def random_sparse(states, actions, width):
    rng = np.random.default_rng(7)
    shape = states, actions, width
    moves = pj.mdp.Sparse(rng.integers(states, size=shape), rng.dirichlet([1] * width, shape[:2]))
    return pj.mdp.MDP(moves, rng.random(shape[:2]) ** 4, 1)


# The model, steps, largest reward, runs and target. No constant was tuned on those without one.
TASKS = {
    "Chain": (chain(), 1000, 10, 10_000, 3450),
    "Double-loop": (double_loop(), 1000, 2, 1000, 393),
    "Grid5": (corner_grid(5), 1000, 1, 1000, 75),
    "Grid10": (corner_grid(10), 2000, 1, 500, 55),
    "Maze": (flag_maze(), 20_000, 3, 200, 1500),
    "chain of 7, slip 0.15, prize 20": (chain(7, slip=0.15, large_reward=20), 2000, 20, 1000, None),
    "chain of 4, slip 0.3": (chain(4, slip=0.3), 1000, 10, 1000, None),
    "grid of 7, slip 0.3": (corner_grid(7, slip=0.3), 3000, 1, 200, None),
    "maze of 18 cells and 2 flags": (flag_maze(OTHER_MAZE, slip=0.15), 6000, 2, 200, None),
    "RiverSwim of 12": (river_swim(12), 5000, 1, 200, None),
    "elevator, 3 floors": (elevator(3), 3000, 0, 200, None),
    "random, S=50, A=5": (random_sparse(50, 5, 4), 5000, 1, 200, None),
}


def start_of(model):
    return np.arange(len(model.rewards)) == 0


def totals(agent, env, num_runs, **options):
    def total(key):
        return agent(key, env, **options).rewards.sum()

    return np.asarray(jax.jit(jax.vmap(total))(jax.random.split(jax.random.key(2027), num_runs)))


def with_error(samples):
    digits = int(abs(samples.mean()) < 500)
    error = samples.std() / len(samples) ** 0.5
    return f"{samples.mean():,.{digits}f} ± {error:.{digits}f}"


def seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function(jax.random.key(0)))
    return time.perf_counter() - start


def explore():
    print("| problem | steps | `explore` | target | `psrl` | model known | a run | first run |")
    print("|---|---|---|---|---|---|---|---|")
    met = True
    for name, (model, num_steps, top, num_runs, target) in TASKS.items():
        env = pj.envs.from_mdp(model, start_of(model))
        options = {"num_steps": num_steps, "max_reward": top}
        run = functools.partial(pj.bayes.explore, env=env, **options)
        first, *later = (seconds(run) for _ in range(6))
        ours = totals(pj.bayes.explore, env, num_runs, **options)
        sampled = totals(pj.bayes.psrl, env, num_runs // 10, num_steps=num_steps)
        known = pj.mdp.solve_finite(model.replace(discount=1), num_steps).values[0]
        print(
            f"| {name} | {num_steps:,} | {with_error(ours)} | {f'{target:,}' if target else ''} "
            f"| {with_error(sampled)} | {known:,.0f} | {1e3 * min(later):.1f} ms | {first:.1f} s |",
            flush=True,
        )
        met &= target is None or ours.mean() >= target
    return met


def river():
    model = river_swim(discount=1)
    env = pj.envs.from_mdp(model, start_of(model))
    best = 500 * pj.mdp.solve_finite(model, 20).values[0]
    regret = best - totals(pj.bayes.psrl, env, 2000, num_steps=10_000, episode_length=20)
    best = 10_000 * pj.mdp.solve_average(model).gain[0]
    continuing = best - totals(pj.bayes.psrl, env, 2000, num_steps=10_000)
    print(f"\nRiverSwim regret of psrl: {with_error(regret)}; unreset {with_error(continuing)}")
    return regret.mean() <= 68.8


def deep_sea(size=20, num_episodes=10_000):
    """By bsuite's rule it is solved once a tenth of all episodes so far have found the treasure."""
    steps = size * num_episodes

    def returns(key):
        env = pj.envs.DeepSea(jax.random.fold_in(key, 1), size)
        runs = (
            pj.bayes.psrl(key, env, steps, episode_length=size),
            pj.bayes.explore(key, env, steps, max_reward=1),
        )
        greedy = pj.rl.q_learning(key, env, steps, epsilon=0.1, num_points=num_episodes)
        return jnp.stack([*(run.rewards.reshape(-1, size).sum(1) for run in runs), greedy.returns])

    found = np.asarray(jax.vmap(returns, out_axes=1)(jax.random.split(jax.random.key(0), 20))) > 0.5
    solved = found.cumsum(-1) > 0.1 * np.arange(1, num_episodes + 1)
    for name, times, finds in zip(("psrl", "explore", "q_learning"), solved, found, strict=True):
        first = times.argmax(1)[times.any(1)] + 1
        when = f", by episode {np.median(first):.0f} (worst {first.max()})" if len(first) else ""
        share = f"treasure in {finds[:, -1000:].mean():.1%} of the last 1,000 episodes"
        print(f"DeepSea {size}, {name}: {len(first)} of {len(times)} solved{when}; {share}")
    return solved[0].any(1).all()


def coverage(belief, key, num_worlds, num_steps=60, num_samples=199):
    """How often the 90% interval for a fixed policy's value holds that of a world from `belief`."""
    policy = jnp.zeros(belief.num_states, int)
    evenly = jnp.full(belief.visits.shape, 1 / belief.num_actions)

    def value(model):
        return pj.mdp.evaluate(model, policy)[0]

    def is_covered(key):
        world_key, walk_key, noise_key, posterior_key = jax.random.split(key, 4)
        world = pj.bayes.sample(world_key, belief, 0.9)
        log = pj.rl.rollout(walk_key, pj.envs.from_mdp(world, start_of(world)), evenly, num_steps)
        noise = pj.bayes.sample_noise(world_key, belief)[log.observations, log.actions]
        rewards = log.rewards + noise * jax.random.normal(noise_key, noise.shape)
        steps = log.observations, log.actions, rewards, log.next_observations
        posterior = pj.bayes.update(belief, *steps)
        keys = jax.random.split(posterior_key, num_samples)
        values = jax.vmap(lambda key: value(pj.bayes.sample(key, posterior, 0.9)))(keys)
        rank = (values < value(world)).sum() / (num_samples + 1)
        return (rank >= 0.05) & (rank < 0.95)

    keys = jax.random.split(key, num_worlds)
    return np.asarray(jax.jit(lambda keys: jax.lax.map(is_covered, keys, batch_size=50))(keys))


def calibration():
    met = True
    for name, slots in ("dense", None), ("sparse", 3):
        covered = coverage(pj.bayes.prior(6, 2, max_successors=slots), jax.random.key(0), 10_000)
        print(f"90% intervals under the {name} prior cover {with_error(100 * covered)}%")
        met &= abs(covered.mean() - 0.9) < 0.01
    return met


if __name__ == "__main__":
    raise SystemExit(not all([explore(), river(), deep_sea(), calibration()]))
