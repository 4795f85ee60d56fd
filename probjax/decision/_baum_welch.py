"""The two halves of an EM iteration over logged episodes, as the shared loop takes them."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from probjax._core.pytree import Additive
from probjax._numerics.chain import run_smoother
from probjax._numerics.em import Algorithm, Setup
from probjax._numerics.packing import Window, sum_shards, sum_windows
from probjax.decision._history import as_chain
from probjax.decision._world import World
from probjax.hmm._emission import frequencies, kept_positive

FIELDS = ("initial", "transitions", "emissions")


class Statistics(Additive):
    """Expected counts, in the shapes of the world's fields. Those of several shards add with `+`.

    Attributes:
        initial: of the episodes that start in each state.
        transitions: of the moves from each state, by each action, to each state.
        emissions: of each observation in each state.
        log_likelihood: the total over the episodes.
    """

    initial: Float[Array, " S"]
    transitions: Float[Array, "*T S A S"]
    emissions: Float[Array, "*T S O"]
    log_likelihood: Float[Array, ""]


def expect(world: World, windows: Window, names: frozenset[str]) -> tuple[dict[str, Array], Array]:
    """The counts of the named fields, and the log-likelihood. Rows are (observations, actions)."""
    return sum_shards(functools.partial(_expect, names), windows, world)


def _expect(names: frozenset[str], windows: Window, world: World) -> tuple[dict[str, Array], Array]:
    sources = {
        "initial": "initial_slope",
        "transitions": "transition_slope",
        # A pass keeps a tally for each of its blocks, which is too much with a time axis.
        "emissions": "tally" if world.emissions.ndim == 2 else "probs",
    }

    def counts(window: Window) -> tuple[dict[str, Array], Array]:
        observations, actions = window.rows
        chain = as_chain(world, observations, actions, window.times)
        chain = chain._replace(weights=window.weights, cuts=window.cuts)
        result = run_smoother(chain, frozenset(sources[name] for name in names))

        def moves() -> Array:
            *steps, size, actions, _ = world.transitions.shape
            slopes = result.transition_slope.reshape(*steps, actions, size, size)
            return world.transitions * slopes.swapaxes(-3, -2)

        def sightings() -> Array:
            if world.emissions.ndim == 2:
                return result.tally
            tally = chain.source.tally(chain.rows, result.probs.T)
            return tally.reshape(len(tally), len(world.emissions), -1).swapaxes(0, 1)

        fields = {
            "initial": lambda: world.initial * result.initial_slope,
            "transitions": moves,
            "emissions": sightings,
        }
        # A set's own order, and so the program, would differ from one process to the next.
        order = sorted(names)
        # A zero is structural: no derivative moves it.
        kept = {name: jnp.where(getattr(world, name) > 0, fields[name](), 0) for name in order}
        return kept, result.log_likelihood

    return sum_windows(counts, windows)


def maximize(counts: dict[str, Array], given: World) -> dict[str, Array]:
    """The counts' frequencies. Rows without data are taken from `given`."""

    def shares(counts: Array, given: Array) -> Array:
        rows = (x.reshape(-1, x.shape[-1]) for x in (counts, given))
        return frequencies(*rows).reshape(given.shape)

    return {name: shares(value, getattr(given, name)) for name, value in counts.items()}


def set_up(world: World, windows: Window, learn: frozenset[str]) -> Setup:
    algorithm = Algorithm(
        lambda fields, rows, given: expect(given.replace(**fields), rows[0], frozenset(fields)),
        lambda _, counts, given: maximize(counts, given),
        lambda fields, _: jax.tree.map(jnp.ones_like, fields),
        _repair if learn else None,
    )
    fields, size = {name: getattr(world, name) for name in sorted(learn)}, windows.weights.sum()
    return Setup(algorithm, world, fields, (windows,), world, size, jnp.zeros_like(size))


def _repair(fields: dict, latest: dict) -> tuple[dict, Array]:
    return jax.tree.map(kept_positive, fields, latest), jnp.array(True)
