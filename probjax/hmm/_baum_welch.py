"""The two halves of a Baum-Welch iteration, as the shared loop takes them."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from probjax._core.pytree import Additive
from probjax._numerics.chain import Chain, run_smoother
from probjax._numerics.em import Algorithm, Setup
from probjax._numerics.packing import Window, sum_shards, sum_windows, typical_log_density
from probjax.hmm._emission import Options, frequencies, kept_positive
from probjax.hmm._model import HMM, over_steps

_EMISSION_FIELDS = frozenset({"probs", "rates", "weights", "means", "covs"})
FIELDS = ("initial", "transition", "emission", *sorted(_EMISSION_FIELDS))


class Statistics(Additive):
    """What `e_step` learns from data. Those of one model on several shards add up with `+`.

    Attributes:
        initial: the expected number of sequences that start in each state.
        transition: that of moves from each state to each.
        emission: the emission's own sums.
        log_likelihood: the total over the sequences.
    """

    initial: Float[Array, " K"]
    transition: Float[Array, "K K"]
    emission: Any
    log_likelihood: Float[Array, ""]


class Plan(NamedTuple):
    """The fields to learn, with "emission" and its own both named, and the type of covariance."""

    learn: frozenset[str]
    covariance: str | None


def plan_for(model: HMM, names: Iterable[str] | None, covariance: str | None) -> Plan:
    learn = frozenset(FIELDS[:3] if names is None else names)
    if "transition" in learn and model.transition.ndim == 3:
        raise ValueError(
            "EM cannot learn model.transition, because it varies with time. Leave it out of learn,"
            " or fit the parameters behind it with probjax.maximize"
        )
    if unknown := learn & _EMISSION_FIELDS - set(model.emission.separate_fields()):
        kind = type(model.emission).__name__
        raise ValueError(
            f"learn names {sorted(unknown)}, which a {kind} emission cannot learn alone"
        )
    if "emission" in learn:
        return Plan(learn | _EMISSION_FIELDS, covariance)
    return Plan(learn | {"emission"} if learn & _EMISSION_FIELDS else learn, covariance)


def expect(
    model: HMM, windows: Window, level: Array | None = None, *, emission: bool = True
) -> Statistics:
    return sum_shards(functools.partial(_expect, emission=emission), windows, model, level)


def _expect(windows: Window, model: HMM, level: Array | None, *, emission: bool) -> Statistics:
    source = model.emission.source()
    wanted = frozenset(["initial_slope", "transition_slope"] + ["tally"] * emission)

    def statistics(window: Window) -> Statistics:
        moves = model.transition if model.transition.ndim == 2 else model.transition[window.times]
        chain = Chain(model.initial, moves, source, window.rows, window.weights, window.cuts, level)
        result = run_smoother(chain._replace(method=window.method), wanted)
        counts = _counts(moves, result.transition_slope).reshape(-1, *moves.shape[-2:]).sum(0)
        starts = _counts(model.initial, result.initial_slope)
        return Statistics(starts, counts, result.tally, result.log_likelihood)

    return sum_windows(statistics, windows)


def maximize(model: HMM, stats: Statistics, given: HMM, plan: Plan, ridge: Array) -> HMM:
    """Fields that are not learned, and states without data, are taken from `given`."""
    fields = {
        "initial": lambda: frequencies(stats.initial[None], given.initial[None])[0],
        "transition": lambda: frequencies(stats.transition, given.transition),
        "emission": lambda: model.emission.improved(
            stats.emission, given.emission, Options(*plan, ridge)
        ),
    }
    return given.replace(**{name: fields[name]() for name in fields if name in plan.learn})


class _Problem(NamedTuple):
    given: HMM
    ridge: Array


def set_up(model: HMM, windows: Window, longest: int, plan: Plan, ridge: Array) -> Setup:
    """`longest` is the number of steps that a time-varying transition must cover."""
    model = model.replace(emission=model.emission.constrained(Options(*plan, ridge)))
    level, size = typical_log_density(windows), windows.weights.sum()
    algorithm = Algorithm(
        _expect_learned,
        functools.partial(_maximize_learned, plan),
        _scales,
        _repair,
        lambda problem: problem.ridge == 0,
    )
    problem = _Problem(model.replace(transition=over_steps(model, longest)), ridge)
    start = _learned(model, plan)
    return Setup(algorithm, model, start, (windows, level), problem, size, level * size)


def _counts(probs: Array, slopes: Array) -> Array:
    """A zero is structural: no derivative moves it."""
    return jnp.where(probs > 0, probs * slopes, 0)


def _learned(model: HMM, plan: Plan) -> dict[str, Any]:
    return {name: value for name, value in vars(model).items() if name in plan.learn}


def _expect_learned(
    fields: dict[str, Any], rows: Any, problem: _Problem
) -> tuple[Statistics, Array]:
    stats = expect(problem.given.replace(**fields), *rows, emission="emission" in fields)
    return stats, stats.log_likelihood


def _maximize_learned(
    plan: Plan, fields: dict[str, Any], stats: Statistics, problem: _Problem
) -> dict[str, Any]:
    model = problem.given.replace(**fields)
    return _learned(maximize(model, stats, problem.given, plan, problem.ridge), plan)


def _scales(fields: dict[str, Any], _: _Problem) -> dict[str, Any]:
    return {k: v.scales() if k == "emission" else jnp.ones_like(v) for k, v in fields.items()}


def _repair(fields: dict[str, Any], latest: dict[str, Any]) -> tuple[dict[str, Any], Array]:
    repaired = {k: kept_positive(v, latest[k]) for k, v in fields.items() if k != "emission"}
    if "emission" not in fields:
        return repaired, jnp.array(True)
    emission, is_valid = fields["emission"].repaired(latest["emission"])
    return repaired | {"emission": emission}, is_valid
