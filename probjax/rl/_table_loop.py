"""The loop of the tabular agents, which learn after every step, and their step sizes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._core import checks
from probjax._core.arguments import FRACTION, Argument, Arguments
from probjax._core.arrays import as_floats
from probjax._core.kernel import raise_unless
from probjax._core.pytree import Pytree
from probjax._numerics.cells import after, load, store
from probjax._numerics.closures import opened
from probjax._numerics.linalg import fold, larger
from probjax._numerics.scan import scan_rollout, written
from probjax._numerics.turns import in_turns
from probjax._numerics.words import words_at
from probjax.rl._curve import Schedule, Tally
from probjax.rl._simulator import UNSOUND, Simulator
from probjax.rl._walking import Trajectory, Walker, advance, start_many

_BLOCK = 1024
# The error of the first guess fades like visits ** -_HASTE; the noise grows with it.
_HASTE = 2


class TableState(Pytree):
    """A tabular run, apart from its table.

    Attributes:
        records: for each entry of the table, its `visits` and its horizon: the discounted number of
            steps that its value covers, which is learned alongside for the default step size.
        action: the one that is taken next.
        steps, episodes: how many are over.
        memory: what else the agent carries from step to step.
    """

    records: Float[Array, "... 2"]
    walker: Walker
    action: Array
    steps: Array
    episodes: Array
    memory: Any = None

    @property
    def visits(self) -> Array:
        """How often each entry was updated, up to 2 ** 24 in float32."""
        return self.records[..., 0]


class Moment(NamedTuple):
    """What an agent learns from: a step, where it stands after it, and the step's own inputs.

    Tables are flat here, and so are the `records`.
    """

    step: Trajectory
    observation: Array
    words: Array
    rates: dict[str, Array]
    discount: Array
    # The share of all steps so far that were an episode's last.
    turnover: Array

    def target(self, ahead: Array) -> Array:
        return self.step.rewards + jnp.where(self.step.terminated, 0, self.discount * ahead)

    def step_size(self, records: Array, place: Array, reach: Array | int = 1) -> Array:
        """`reach` is 1 over the number of steps that one update looks ahead."""
        if "step_size" in self.rates:
            return self.rates["step_size"]
        visits, horizon = load(records, 2 * place), load(records, 2 * place + 1)
        # Beyond so many visits, smaller updates would be lost to rounding.
        most = 1 / (64 * jnp.finfo(visits.dtype).eps)
        span = _HASTE * larger(horizon * reach, jnp.ones_like(horizon))
        return span / (span + jnp.where(visits < most, visits, most))

    def recorded(self, records: Array, place: Array, ahead: Array) -> Array:
        """After an update of the entry at `place` from the one at `ahead`."""
        visits, horizon = load(records, 2 * place), load(records, 2 * place + 1)
        if "step_size" not in self.rates:
            later = jnp.where(self.step.terminated, 0, self.discount * load(records, 2 * ahead + 1))
            horizon += self.step_size(records, place) * (1 + later - horizon)
        record = lax.optimization_barrier(jnp.stack([visits + 1, horizon]))
        return written(records, record, (2 * place).astype(jnp.uint32))

    def moved(
        self, table: Array, records: Array, place: Array, ahead: Array
    ) -> tuple[Array, Array]:
        """After one step of the entry at `place` towards its target."""
        old = load(table, place)
        change = self.step_size(records, place) * (self.target(load(table, ahead)) - old)
        table = store(table, place, lax.optimization_barrier(old + change))
        return table, self.recorded(records, after(table, place), ahead)


# (table, records, memory, moment) -> (table, records, memory, the next action)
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
        steps = jnp.int32(0)
        walker = Walker.start(self.simulator, self.words_before(steps)[0], table.dtype)
        action = choose(self.words_before(steps)[1], walker.observation)
        records = jnp.stack([jnp.zeros_like(table), jnp.ones_like(table)], -1)
        return TableState(records, walker, action, steps, steps)

    def words_before(self, step: Array) -> tuple[Array, Array]:
        """Those for a start, and those with which the agent chose its action for `step`."""
        first, second = self.simulator.num_words[0], sum(self.simulator.num_words)
        words = _words(self.seed, step - 1, second + self.num_words)
        return words[:first], words[second:]

    def rates_at(self, steps: Array) -> dict[str, Array]:
        """Those that are schedules."""
        schedules: Any = {name: rate for name, rate in self.rates.items() if callable(rate)}
        dtype = self.discount.dtype
        return {name: jax.vmap(rate)(steps).astype(dtype) for name, rate in schedules.items()}

    def run(
        self, learn: Learn, table: Array, state: TableState, plan: Schedule
    ) -> tuple[Array, dict[str, Any]]:
        """The table, and the fields of a `Training`."""
        simulator, dtype = self.simulator, table.dtype
        plan = plan._replace(size=_block_size(plan))
        first, second = simulator.num_words[0], sum(simulator.num_words)
        constant: Any = {k: x for k, x in self.rates.items() if not (x is None or callable(x))}

        def one_step(carry: Any, inputs: Any) -> tuple[Any, None]:
            (table, state, tally), (words, fresh, rates, share) = carry, inputs
            words = jnp.array(words, jnp.uint32)
            walker, step, earned = advance(
                simulator, state.walker, state.action, words[: second - first], lambda _: fresh
            )
            episodes = state.episodes + step.is_last
            turnover, own = episodes.astype(dtype) * share, words[second - first :]
            moment = Moment(
                step, walker.observation, own, constant | rates, self.discount, turnover
            )
            table, records, memory, action = learn(table, state.records, state.memory, moment)
            reward = step.rewards
            if self.checks_steps or not simulator.is_trusted:
                sound = simulator.is_sound(step)
                reward = jnp.where(sound, reward, jnp.nan)
            tally = jax.tree.map(jnp.add, tally, Tally.of(reward, step.is_last, earned))
            state = TableState(records, walker, action, state.steps, episodes, memory)
            return (table, state, tally), None

        def block(carry: tuple[Array, TableState, Array], size: int) -> tuple:
            table, state, in_range = carry
            steps = state.steps + jnp.arange(size, dtype=jnp.int32)
            words = _words(self.seed, steps, second + self.num_words)
            rates = self.rates_at(steps)
            for values in rates.values():
                in_range &= fold(jnp.logical_and, checks.is_fraction(values))
            fresh = start_many(simulator, words, dtype)
            inputs = list(words[first:]), fresh, rates, 1 / (steps + 1).astype(dtype)
            zero = jnp.zeros((), dtype)
            start = table, state, Tally(zero, jnp.int32(0), zero)
            table, state, tally = scan_rollout(one_step, start, inputs)[0]
            state = state.replace(steps=state.steps + size)
            return (table, state, in_range), tally, state.walker.earned

        plan.require_room(state.steps)
        shape, state = table.shape, state.replace(records=state.records.ravel())
        run = partial(plan.run, block, (table.ravel(), state, jnp.array(True)), state.steps)
        # A progress bar can follow a batch only if its members advance together.
        (table, state, in_range), curves = in_turns(run) if plan.label is None else run()
        raise_unless(in_range, f"a schedule for {' or '.join(self.rates)} left the range 0 to 1")
        raise_unless(jnp.isfinite(curves["rewards"].sum()), UNSOUND)
        state = state.replace(records=state.records.reshape(*shape, 2))
        return table.reshape(shape), {**curves, "state": state}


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
