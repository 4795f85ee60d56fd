"""The loop of the tabular agents, which learn after every step, and their step sizes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core import checks
from probjax._core.arguments import FRACTION, Argument, Arguments
from probjax._core.arrays import as_floats
from probjax._core.kernel import raise_unless
from probjax._core.pytree import Pytree
from probjax._numerics.cells import after, load, store
from probjax._numerics.closures import opened
from probjax._numerics.linalg import fold
from probjax._numerics.turns import in_turns
from probjax._numerics.words import words_at
from probjax.rl._curve import Schedule, Tally
from probjax.rl._given_policy import UNSOUND
from probjax.rl._simulator import Simulator
from probjax.rl._walking import Trajectory, Walker, advance, start_many

_BLOCK = 1024
# The error of the first guess fades like visits ** -_HASTE; the noise grows with it.
_HASTE = 2


class TableState(Pytree):
    """A tabular run, apart from its table.

    Attributes:
        visits: how often each entry of the table was updated, up to 2 ** 24 in float32.
        action: the one that is taken next.
        steps, endings: the steps taken, and the episodes that have terminated.
        memory: what else the agent carries from step to step.
    """

    visits: Array
    walker: Walker
    action: Array
    steps: Array
    endings: Array
    memory: Any = None


class Moment(NamedTuple):
    """What an agent learns from: a step, where it stands after it, and the step's own inputs."""

    step: Trajectory
    observation: Array
    words: Array
    rates: dict[str, Array]
    # 1 - discount * P(the episode goes on): one over the horizon that the values have.
    leak: Array

    def step_size(self, visits: Array, reach: Array | int = 1) -> Array:
        """`reach` is 1 over the number of steps that one update looks ahead."""
        if "step_size" in self.rates:
            return self.rates["step_size"]
        # Beyond so many visits, smaller updates would be lost to rounding.
        most = 1 / (64 * jnp.finfo(visits.dtype).eps)
        span = _HASTE * jnp.where(reach > self.leak, reach, self.leak)
        return span / (span + jnp.where(visits < most, visits, most) * self.leak)

    def moved(
        self, table: Array, visits: Array, place: Array, target: Array
    ) -> tuple[Array, Array]:
        """The table with one entry a step nearer to `target`, and the visit counted."""
        old, number = load((table, visits), place)
        new = lax.optimization_barrier(old + self.step_size(number) * (target - old))
        table = store(table, place, new)
        return table, counted(visits, after(table, place))


def counted(visits: Array, place: Array) -> Array:
    return store(visits, place, load(visits, place) + 1)


# (table, visits, memory, moment) -> (table, visits, memory, the next action)
Learn = Callable[[Array, Array, Any, Moment], tuple[Array, Array, Any, Array]]


class TableRun(NamedTuple):
    """`rates` are numbers or schedules, by name. `num_words` are for the agent's own choices."""

    simulator: Simulator
    seed: Array
    discount: Array
    rates: dict[str, Any]
    num_words: int
    checks_steps: bool = False

    def first_state(self, table: Array, choose: Callable[[Array, Array], Array]) -> TableState:
        own = self.simulator.num_words[0]
        words = words_at(self.seed, jnp.int32(-1), own + self.num_words)
        walker = Walker.start(self.simulator, words[:own], table.dtype)
        action = choose(words[own:], walker.observation)
        return TableState(jnp.zeros_like(table), walker, action, jnp.int32(0), jnp.int32(0))

    def rates_at(self, steps: Array) -> dict[str, Array]:
        """Those that are schedules."""
        schedules = {name: rate for name, rate in self.rates.items() if callable(rate)}
        dtype = self.discount.dtype
        return {name: jax.vmap(rate)(steps).astype(dtype) for name, rate in schedules.items()}

    def run(
        self, learn: Learn, table: Array, state: TableState, plan: Schedule
    ) -> tuple[Array, dict[str, Any]]:
        """The table, and the fields of a `Training`."""
        simulator, dtype = self.simulator, table.dtype
        plan = plan._replace(size=_block_size(plan))
        first, second = simulator.num_words[0], sum(simulator.num_words)
        constant = {k: x for k, x in self.rates.items() if not (x is None or callable(x))}

        def one_step(carry: Any, inputs: Any) -> tuple[Any, None]:
            (table, state, tally), (words, fresh, rates, share) = carry, inputs
            words = jnp.array(words, jnp.uint32)
            walker, step, earned = advance(
                simulator, state.walker, state.action, words[: second - first], lambda _: fresh
            )
            endings = state.endings + step.terminated
            leak = 1 - self.discount + self.discount * (endings + 1).astype(dtype) * share
            moment = Moment(
                step, walker.observation, words[second - first :], constant | rates, leak
            )
            table, visits, memory, action = learn(table, state.visits, state.memory, moment)
            reward = step.rewards
            if self.checks_steps or not simulator.is_trusted:
                sound = simulator.is_sound(step.observations, state.action, reward)
                reward = jnp.where(sound, reward, jnp.nan)
            tally = jax.tree.map(jnp.add, tally, Tally.of(reward, step.is_last, earned))
            return (
                table,
                TableState(visits, walker, action, state.steps, endings, memory),
                tally,
            ), None

        def block(carry: tuple[Array, TableState, Array], size: int) -> tuple:
            table, state, in_range = carry
            steps = state.steps + jnp.arange(size, dtype=jnp.int32)
            words = _words(self.seed, steps, second + self.num_words)
            rates = self.rates_at(steps)
            for values in rates.values():
                in_range &= fold(jnp.logical_and, checks.is_fraction(values))
            fresh = start_many(simulator, words, dtype)
            inputs = list(words[first:]), fresh, rates, 1 / (steps + 2).astype(dtype)
            zero = jnp.zeros((), dtype)
            carry = table, state, Tally(zero, jnp.int32(0), zero)
            table, state, tally = lax.scan(one_step, carry, inputs)[0]
            state = state.replace(steps=state.steps + size)
            return (table, state, in_range), tally, state.walker.earned

        run = partial(plan.run, block, (table, state, jnp.array(True)), state.steps)
        # A progress bar can follow a batch only if its members advance together.
        (table, state, in_range), curves = in_turns(run) if plan.label is None else run()
        raise_unless(in_range, f"a schedule for {' or '.join(self.rates)} left the range 0 to 1")
        raise_unless(jnp.isfinite(curves["rewards"].sum()), UNSOUND)
        return table, {**curves, "state": state}


def _words(seed: Array, steps: Array, number: int) -> Array:
    """Words come in pairs, and a step's draws use far fewer bits than two of them hold. So an odd
    one, which seeds a start, is a hash of others."""
    if number % 2 == 0 or number == 1:
        return words_at(seed, steps, number)
    words = words_at(seed, steps, number - 1)
    mixed = (words[-1] ^ words[-1] >> 15) * jnp.uint32(0x2C1B3C6D) + words[-2]
    return jnp.concatenate([((mixed ^ mixed >> 15) * jnp.uint32(0x297A2D39))[None], words])


def _block_size(plan: Schedule) -> int:
    """If possible a divisor of the number of steps, as a shorter block is compiled apart."""
    longest = max(1, min(_BLOCK, plan.num_steps // plan.num_points))
    sizes = range(longest, longest // 4, -1)
    return next((size for size in sizes if plan.num_steps % size == 0), longest)


def _convert_rate(name: str, rate: Any) -> Any:
    if not callable(rate):
        return as_floats(name, rate)
    step = jax.ShapeDtypeStruct((), jnp.int32)
    return opened(lambda step: checks.with_shape(name, jnp.asarray(rate(step)), "", ()), step)


def _check_rate(name: str, rate: Any, arguments: Arguments) -> Any:
    return rate if callable(rate) else FRACTION.check(name, rate, arguments)


RATE = Argument(_convert_rate, _check_rate)
