"""Learn backgammon by TD(lambda) self-play, like Tesauro's TD-Gammon, and beat a random player.

A network values positions, and the player makes the legal move that leads to the best one. The
dice do all the exploring. The game is pgx's (`pip install pgx`), where a step moves one checker,
so the player looks one checker ahead. It plays to win: gammons count as plain wins.
"""

import time

import jax
import jax.numpy as jnp
import optax
import pgx
from jax import Array, lax

import probjax as pj

GAMES, STEPS, TRACE_DECAY = 64, 16, 0.8  # An update follows 16 steps in each of 64 games.
MAX_MOVES = 30  # Either of two dice, for any of 15 checkers.
# An observation counts checkers on 24 points, 2 bars and 2 trays, the mover's as positive and the
# opponent's as negative, and then how many times each face of the dice is still to be played.
BAR, THEIR_BAR, OFF, DICE = 24, 25, 26, 28

env = pgx.make("backgammon")
network = pj.rl.MLP(hidden=(64,))


def afterstate(position: Array, action: Array) -> Array:
    """The observation after a legal action, still from the mover's side and before any new roll."""
    origin, die = jnp.divmod(action, 6)  # Origin 0 passes, 1 is the bar, and 2 the first point.
    source = jnp.where(origin == 1, BAR, origin - 2)
    target = jnp.where(origin + die <= 24, origin + die - 1, OFF)
    at = jnp.eye(len(position), dtype=position.dtype)
    moved = position - at[source] + at[target] - at[DICE + die]
    moved += (position[target] == -1) * (at[target] - at[THEIR_BAR])
    return jnp.where(origin == 0, position.at[DICE:].set(0), moved)


def features(position: Array) -> list[Array]:
    """Tesauro's four units for each point and side, then the bars, the trays and the dice."""
    points = jnp.concatenate([position[:BAR], -position[:BAR]])
    units = [points >= 1, points >= 2, points >= 3, jnp.maximum(points - 3, 0) / 2]
    return [*units, position[BAR:OFF] / 2, position[OFF:DICE] / 15, position[DICE:] / 2]


def value(params: optax.Params, position: Array) -> Array:
    """The chance that the player who just moved wins, less the chance that they lose."""
    return jnp.tanh(network.apply(params, features(position))[0])


def greedy(params: optax.Params, state: pgx.State) -> Array:
    """The legal action with the best afterstate. Ties go to the rearmost checker."""
    legal, actions = lax.top_k(state.legal_action_mask.astype(float), MAX_MOVES)
    values = jax.vmap(lambda a: value(params, afterstate(state.observation, a)))(actions)
    return actions[jnp.where(legal, values, -jnp.inf).argmax()]


def self_play(params: optax.Params, state: pgx.State, key: Array) -> tuple[pgx.State, Array, Array]:
    """Play on, starting again after a win. Gives the last state, afterstates and their targets."""
    keys = jax.random.split(key, STEPS + 1)
    opening = env.init(keys[0])

    def step(state: pgx.State, key: Array) -> tuple[pgx.State, tuple[Array, Array, Array]]:
        action, mover = greedy(params, state), state.current_player
        after = env.step(state, action, key)
        reward = jnp.sign(after.rewards[mover])
        discount = jnp.where(after.current_player == mover, 1.0, -1.0) * ~after.terminated
        after = lax.cond(after.terminated, lambda: opening, lambda: after)
        return after, (afterstate(state.observation, action), reward, discount)

    state, (positions, rewards, discounts) = lax.scan(step, state, keys[1:])
    next_values = jax.vmap(value, (None, 0))(params, positions[1:])
    targets = pj.rl.lambda_returns(rewards[:-1], discounts[:-1], next_values, TRACE_DECAY)
    return state, positions[:-1], targets


def train(params: optax.Params, key: Array, updates: int) -> optax.Params:
    """Move the values towards their lambda returns, one gradient step for each stretch of play."""
    optimizer = optax.adam(optax.linear_schedule(1e-2, 1e-3, updates))

    def loss(params: optax.Params, positions: Array, targets: Array) -> Array:
        values = jax.vmap(value, (None, 0))(params, jnp.concatenate(positions))
        return jnp.mean((values - targets.ravel()) ** 2)

    def update(carry: tuple, keys: Array) -> tuple[tuple, None]:
        params, moments, states = carry
        states, positions, targets = jax.vmap(self_play, (None, 0, 0))(params, states, keys)
        change, moments = optimizer.update(jax.grad(loss)(params, positions, targets), moments)
        return (optax.apply_updates(params, change), moments, states), None

    keys = jax.random.split(key, (updates + 1, GAMES))
    start = params, optimizer.init(params), jax.vmap(env.init)(keys[0])
    return lax.scan(update, start, keys[1:])[0][0]


def wins(params: optax.Params, key: Array, side: Array) -> Array:
    """Whether the network, as player `side`, wins a whole game against uniformly random moves."""

    def step(carry: tuple[pgx.State, Array]) -> tuple[pgx.State, Array]:
        state, (key, choice, dice) = carry[0], jax.random.split(carry[1], 3)
        random = jax.random.categorical(choice, jnp.where(state.legal_action_mask, 0, -jnp.inf))
        action = jnp.where(state.current_player == side, greedy(params, state), random)
        return env.step(state, action, dice), key

    first, key = jax.random.split(key)
    end, _ = lax.while_loop(lambda carry: ~carry[0].terminated, step, (env.init(first), key))
    return end.rewards[side] > 0


def main(updates: int = 1000, games: int = 2000, seed: int = 0) -> None:
    init_key, train_key, test_key = jax.random.split(jax.random.key(seed), 3)
    untrained = network.init(init_key, features(jnp.zeros(DICE + 6)))
    start = time.perf_counter()
    trained = jax.block_until_ready(jax.jit(train, static_argnums=2)(untrained, train_key, updates))
    seconds = time.perf_counter() - start
    print(f"trained on {updates * GAMES * STEPS:,} moves in {seconds:.0f} s, compilation included")
    play = jax.jit(jax.vmap(wins, (None, 0, 0)))
    for label, params in [("untrained", untrained), ("trained", trained)]:
        rate = play(params, jax.random.split(test_key, games), jnp.arange(games) % 2).mean()
        error = (rate * (1 - rate) / games) ** 0.5
        print(f"{label:9} wins {rate:.1%} +/- {error:.1%} of {games:,} games against random moves")


if __name__ == "__main__":
    main()
