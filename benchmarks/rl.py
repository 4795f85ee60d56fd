"""Steps a second. Runs are random, so answers are what all contenders learn, within its noise."""

import functools

import jax
import numpy as np

import probjax as pj
from benchmarks.harness import Run, Workload

DISCOUNT, STEP_SIZE, EPSILON = 0.9, 0.1, 0.1


@functools.cache
def numba_loops():
    """Q-learning for many seeds: in turn, and on all cores."""
    import numba

    @numba.njit(fastmath=True)
    def learn(seed, sums, successors, rewards, num_steps):
        np.random.seed(seed)
        q, state, num_actions = np.zeros(rewards.shape), 0, rewards.shape[1]
        for _ in range(num_steps):
            action = 0
            if np.random.random() < EPSILON:
                action = np.random.randint(num_actions)
            else:
                for other in range(1, num_actions):
                    if q[state, other] > q[state, action]:
                        action = other
            draw, low, high = np.random.random(), 0, sums.shape[2] - 1
            while low < high:
                middle = (low + high) // 2
                low, high = (
                    (middle + 1, high) if sums[state, action, middle] <= draw else (low, middle)
                )
            following = low if successors is None else successors[state, action, low]
            best = q[following, 0]
            for other in range(1, num_actions):
                best = max(best, q[following, other])
            q[state, action] += STEP_SIZE * (
                rewards[state, action] + DISCOUNT * best - q[state, action]
            )
            state = following
        return q

    def many(num_seeds, sums, successors, rewards, num_steps):
        tables = np.empty((num_seeds, *rewards.shape))
        for seed in numba.prange(num_seeds):
            tables[seed] = learn(seed, sums, successors, rewards, num_steps)
        return tables

    return numba.njit(many), numba.njit(many, parallel=True)


def q_learning(states, actions, width, num_steps, num_seeds=1, parallel=False):
    """Dense without a `width`. All actions in a state pay alike, so ties matter to no answer."""
    rng = np.random.default_rng(0)
    probs = rng.dirichlet(np.ones(width or states), (states, actions))
    successors = rng.integers(states, size=probs.shape) if width else None
    rewards = np.repeat(rng.random((states, 1)), actions, 1)
    model = pj.mdp.MDP(pj.mdp.Sparse(successors, probs) if width else probs, rewards, DISCOUNT)
    env, sums = pj.envs.from_mdp(model, np.arange(states) == 0), probs.cumsum(-1)

    def numba():
        loop = numba_loops()[parallel]
        return Run(lambda: loop(num_seeds, sums, successors, rewards, num_steps), mean_value)

    def mean_value(q_values):
        return np.max(q_values, -1).mean()

    function = functools.partial(
        pj.rl.q_learning, num_steps=num_steps, step_size=STEP_SIZE, epsilon=EPSILON
    )
    key = jax.random.key(0)
    if num_seeds > 1:
        function, key = jax.jit(jax.vmap(function, (0, None))), jax.random.split(key, num_seeds)
    target = 3 if num_seeds > 1 else 2
    return Workload(
        function, (key, env), lambda run: mean_value(run.q_values), {"numba": numba}, target, 0.05
    )


def rejax_ppo(total, hidden=(64, 64), **settings):
    """Its training function, without the evaluations that it would make along the way."""
    from rejax import PPO

    agent = PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": hidden},
        total_timesteps=total,
        eval_freq=total,
        skip_initial_evaluation=True,
        **settings,
    ).replace(eval_callback=lambda *_: 0)

    def train(key):
        state = agent.train(key)[0]
        return state.actor_ts.params, state.critic_ts.params, state.global_step

    return agent, train


def ppo(num_envs, length, num_epochs, num_minibatches, width, num_steps, num_seeds=1):
    """The two differ in what they learn, so they are held only to the same number of steps."""
    shape = {"num_envs": num_envs, "num_epochs": num_epochs, "num_minibatches": num_minibatches}
    network, key = pj.rl.MLP((width, width)), jax.random.key(0)
    options = {"network": network, "value_network": network, "step_size": 3e-4, **shape}
    function = functools.partial(pj.rl.ppo, num_steps=num_steps, rollout_length=length, **options)
    if num_seeds > 1:
        function, key = jax.jit(jax.vmap(function, (0, None))), jax.random.split(key, num_seeds)

    def rejax():
        train = rejax_ppo(num_steps, network.hidden, **shape, num_steps=length)[1]
        train = jax.jit(jax.vmap(train) if num_seeds > 1 else train)
        return Run(lambda: train(key), lambda result: result[2])

    arguments = key, pj.envs.CartPole()
    return Workload(function, arguments, lambda run: run.steps[..., -1], {"rejax": rejax}, 1)


WORKLOADS = {
    "Q-learning, dense, S=50, A=4, 1M steps": lambda: q_learning(50, 4, None, 10**6),
    "Q-learning, sparse, S=100, A=4, 1M steps": lambda: q_learning(100, 4, 3, 10**6),
    "Q-learning, sparse, S=1,000, A=10, 1M steps": lambda: q_learning(1000, 10, 8, 10**6),
    "Q-learning, sparse, S=200, A=40, 1M steps": lambda: q_learning(200, 40, 3, 10**6),
    "Q-learning, sparse, S=100k, A=4, 5M steps": lambda: q_learning(100_000, 4, 3, 5 * 10**6),
    "Q-learning, dense, S=50, 256 seeds of 50k steps": lambda: q_learning(50, 4, None, 50_000, 256),
    "Q-learning, sparse, S=100, 256 seeds of 50k steps": lambda: q_learning(100, 4, 3, 50_000, 256),
    "Q-learning, dense, S=50, 256 seeds, numba on both cores": lambda: q_learning(
        50, 4, None, 50_000, 256, True
    ),
    "PPO, rejax's default sizes, 131k steps": lambda: ppo(64, 64, 8, 16, 64, 2**17),
    "PPO, our default sizes, 131k steps": lambda: ppo(16, 128, 4, 8, 64, 2**17),
    "PPO, layers of 256, 33k steps": lambda: ppo(32, 128, 4, 4, 256, 2**15),
    "PPO, 32 seeds of 16k steps": lambda: ppo(16, 128, 4, 8, 64, 2**14, 32),
}
