import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from probjax import lds, nonlinear, problems
from tests.models import random_lds
from tests.reference.lds import kalman_filter
from tests.reference.nonlinear import filter_and_smooth, wrap
from tests.support import (
    as_numpy,
    assert_close,
    derivatives,
    differences,
    moved,
    random_cov,
    with_gaps,
)

each_method = pytest.mark.parametrize("method", ["extended", "unscented"])
STEPS = 30


def results(track):
    return track.means, track.covs, track.log_likelihood


def steer(units, state, control, xp=jnp):
    """A robot's place and heading. It keeps the heading within a turn."""
    (x, y, heading), (speed, turn) = state / units, control
    heading = xp.arctan2(xp.sin(heading + turn), xp.cos(heading + turn))
    return xp.array([x + speed * xp.cos(heading), y + speed * xp.sin(heading), heading]) * units


def sight(units, state, xp=jnp):
    """The range and relative bearing of a beacon at the origin."""
    x, y, heading = state / units
    return xp.array([xp.hypot(x, y) * units[0], xp.arctan2(-y, -x) - heading])


def drive(method, units=(1, 1, 1)):
    """A lap with gaps, in which both angles wrap. Returns the model, data and smoothed track."""
    rng, units = np.random.default_rng(0), np.array(units, np.float32)
    controls = np.float32([1, 0.25] + 0.05 * rng.normal(size=(STEPS - 1, 2)))
    states = [np.array([6, 3, 1.0])]
    for control in controls:
        states.append(steer(np.ones(3), states[-1], control, np) + 0.03 * rng.normal(size=3))
    y = [sight(np.ones(3), state, np) + 0.1 * rng.normal(size=2) for state in states]
    y = np.float32(with_gaps(rng, wrap(y, [1]), 0.2) * units[::2])
    model = lds.LDS(
        [6.2, 2.7, 1.1] * units,
        0.1 * random_cov(rng, 3) * np.outer(units, units),
        Partial(steer, units),
        0.002 * np.array([random_cov(rng, 3) for _ in controls]) * np.outer(units, units),
        Partial(sight, units),
        0.01 * random_cov(rng, 2) * np.outer(units[::2], units[::2]),
    )
    track = nonlinear.smooth(model, y, controls, method=method, angles=1, state_angles=[2])
    return model, y, controls, track


@each_method
@pytest.mark.old_jax
def test_a_robot_is_smoothed_as_in_the_textbook(method):
    model, y, controls, track = drive(method)

    def move(t, state):
        place = steer(np.ones(3), state, controls[t].astype(float), np)[:2]
        return np.append(place, state[2] + controls[t, 1])

    _, (means, *rest) = filter_and_smooth(
        as_numpy(model), move, lambda _, s: sight(np.ones(3), s, np), y, method, [1]
    )
    assert np.ptp(means[:, 2]) > 2 * np.pi
    assert_close(results(track), (wrap(means, [2]), *rest), 5e-5)


@each_method
def test_units_change_nothing_else(method):
    units = np.array([1e-9, 1e7, 1])
    (_, y, _, want), (*_, got) = drive(method), drive(method, units)
    total = got.log_likelihood + np.isfinite(y[:, 0]).sum() * np.log(units[0])
    assert_close((got.means / units, got.covs / np.outer(units, units), total), results(want), 5e-5)


@each_method
def test_a_scalar_model_with_offsets_is_filtered_as_in_the_textbook(method):
    rng = np.random.default_rng(1)
    drifts, biases = np.float32(rng.normal(size=(2, STEPS, 1)))
    y = np.float32(with_gaps(rng, rng.uniform(0, 3, STEPS), 0.2))
    model = lds.LDS(1, 0.5, jnp.sin, 0.1, lambda s: jnp.exp(s[0] / 2), 0.3, None, drifts, biases)
    want, _ = filter_and_smooth(
        as_numpy(lds.LDS([1], [[0.5]], None, [[0.1]], None, [[0.3]])),
        lambda t, s: np.sin(s) + drifts[t],
        lambda t, s: np.exp(s / 2) + biases[t],
        y[:, None],
        method,
    )
    assert_close(results(nonlinear.filter(model, y, method=method)), want, 1e-5)


def as_functions(model, *names):
    return model.replace(**{name: Partial(jnp.matmul, getattr(model, name)) for name in names})


@pytest.mark.parametrize(
    ("method", "names"), [("extended", ["emission"]), ("unscented", ["transition", "emission"])]
)
def test_linear_functions_give_the_kalman_filter(method, names):
    rng = np.random.default_rng(2)
    plain, controls = random_lds(rng, 2, 2, 1), rng.normal(size=(STEPS, 1))
    y = np.float32(with_gaps(rng, rng.normal(size=(STEPS, 2)), 0.2))
    singular = plain.replace(
        initial_cov=np.ones((2, 2)),
        transition_cov=random_cov(rng, 2, rank=1),
        emission_cov=np.diag([0, 1]),
    )
    vague = plain.replace(initial_cov=1e10 * plain.initial_cov)
    # The sigma points are closer to the mean than its last digit.
    far = lds.LDS(
        [1e6, 0],
        1e-4 * np.eye(2),
        np.eye(2),
        1e-6 * np.eye(2),
        np.eye(2),
        np.eye(2),
        *np.zeros((3, 2)),
    )
    for model, readings in [(plain, y), (singular, y), (vague, y), (far, y + np.float32([1e6, 0]))]:
        model = model.replace(control=model.control.reshape(2, 1))
        got = nonlinear.filter(as_functions(model, *names), readings, controls, method=method)
        want = kalman_filter(as_numpy(model), readings.astype(float), controls)
        assert_close(results(got), want, 1e-5)


def test_errors_on_radar_tracks_match_the_covariances():
    # From the second station, on a mountain, the climbing missile crosses the bearing pi.
    stations = np.repeat([[40e3, 0], [60e3, 8e3]], 200, axis=0)

    def simulate(key, station):
        model = problems.range_bearing_radar(station=station)
        states, y = nonlinear.sample(key, model, 100, angles=[1])
        track = nonlinear.smooth(model, y, angles=[1])
        errors = {"smoothed states": (states - track.means, track.covs)}
        for method in ("extended", "unscented"):
            track = nonlinear.filter(model, y, method=method, angles=[1])
            errors[f"{method} states"] = states - track.means, track.covs
            # Normalised, the residual after an update is the innovation.
            slopes = jax.vmap(jax.jacfwd(model.emission))(track.means)
            residuals = y - jax.vmap(model.emission)(track.means)
            spreads = model.emission_cov - slopes @ track.covs @ slopes.mT
            errors[f"{method} innovations"] = residuals, spreads
        return y, errors

    keys = jax.random.split(jax.random.key(0), len(stations))
    y, errors = as_numpy(jax.jit(jax.vmap(simulate))(keys, stations))
    assert (np.ptp(y[200:, :, 1], axis=1) > 6).all()
    for name, (error, cov) in errors.items():
        # Innovations are independent: their standard error is 0.007, and the states' about 0.02.
        error, slack = (error, 0.07) if "states" in name else (wrap(error, [1]), 0.025)
        squares = (error * np.linalg.solve(cov, error[..., None])[..., 0]).reshape(2, -1).mean(1)
        print(name, squares.round(3))
        np.testing.assert_allclose(squares, 1, atol=slack, err_msg=name)


def test_an_angle_may_be_unknown_and_a_missing_sensor_undefined():
    def sense(state):
        return [state[0], jnp.log(state[0])]

    model = lds.LDS(-1, 10, 1, 0, sense, 0.01 * np.eye(2))
    track = nonlinear.filter(model, [[3, np.nan]], method="unscented", angles=0, state_angles=0)
    assert track.means.item() == pytest.approx(3, abs=0.01)
    assert track.covs.item() == pytest.approx(0.01, rel=0.01)


def swing(rate, state, control):
    return jnp.array([state[0] + state[1] / control[0], state[1] - rate * jnp.sin(state[0])])


def test_derivatives_match_differences(float64):
    """The unscented method corrects the extended one, so this covers both."""
    rng = np.random.default_rng(3)
    y, controls = with_gaps(rng, rng.uniform(0, 1, (8, 2)), 0.3), rng.uniform(2, 3, 7)
    y[0] = np.nan  # The emission has no derivative at the first mean.
    arguments = 0.3, random_cov(rng, 2), random_cov(rng, 2), y, controls
    direction = jax.tree.map(lambda x: np.nan_to_num(x) * rng.normal(size=np.shape(x)), arguments)

    def sense(state):
        return jnp.array([jnp.hypot(*state), jnp.sin(state[1])])

    def score(t):
        rate, cov, noise, y, controls = moved(arguments, direction, t)
        cov, noise = cov @ cov.T / 4, noise @ noise.T
        model = lds.LDS([0, 0], cov, Partial(swing, rate), cov / 4, sense, noise, None, [rate, t])
        track = nonlinear.filter(model, y, controls, method="unscented", angles=[1])
        return sum((x * np.cos(np.arange(x.size)).reshape(x.shape)).sum() for x in results(track))

    np.testing.assert_allclose(derivatives(score), differences(score), rtol=1e-5)


def test_derivatives_at_zero_noise_are_those_of_the_kalman_filter():
    model, y = lds.LDS([1], [[0]], [[0.9]], [[0]], [[2]], [[1]]), [1, np.nan, 3, 2]

    def unscented(model):
        model = as_functions(model, "transition", "emission")
        return nonlinear.log_likelihood(model, y, method="unscented")

    assert_close(jax.grad(unscented)(model), jax.grad(lds.log_likelihood)(model, y), 1e-5)


def test_derivatives_reach_closures_which_are_neither_kept_nor_stale():
    gain, alive = 1.0, []

    def sense(state):
        return gain * state

    def total(value):
        nonlocal gain
        gain = value
        alive.append(weakref.ref(value) if isinstance(value, jax.core.Tracer) else lambda: None)
        result = nonlinear.log_likelihood(lds.LDS(0, 1, 1, 0, sense, 1), [2])
        gain = 1.0
        return result

    total(1.0)
    gains = np.float32([0.5, 3])
    variances = gains**2 + 1
    slopes = jax.jit(jax.vmap(jax.grad(total)))(gains)
    assert_close(slopes, gains * (4 - variances) / variances**2, 1e-6)
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_a_second_model_with_the_same_functions_is_not_traced():
    calls = []

    def sense(state):
        calls.append(state.shape)
        return state**2

    nonlinear.filter(lds.LDS(1, 1, 1, 0, sense, 1), [2])
    calls.clear()
    assert nonlinear.filter(lds.LDS(3, 1, 1, 0, sense, 4), [11]).means.item() == pytest.approx(3.3)
    assert not calls
    with pytest.raises(ValueError, match=r"model.emission_cov must be symmetric and positive"):
        nonlinear.filter(lds.LDS(3, 1, 1, 0, sense, -4), [11])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"transition": lambda s: s[0]}, {}, r"model.transition has shape \(\), .* \[n\] = \(2,\)"),
        ({"emission": lambda s: s}, {}, r"model.emission has shape \(2,\), .* \[m\] = \(1,\)"),
        ({"transition": lambda s, u: s}, {}, r"model.transition cannot take .* no control"),
        ({}, {"controls": np.ones(4)}, r"cannot take .* a control of shape \(1,\)"),
        ({}, {"controls": np.ones((2, 3))}, r"controls has shape \(2, 3\), .* \(4, 3\)"),
        ({"emission_cov": np.eye(2)}, {}, r"observations has shape \(4,\), .* \(T, 2\)"),
        ({"transition_cov": 1}, {}, r"model.transition_cov has shape \(\), .* \(2, 2\)"),
        ({}, {"angles": [1]}, r"angles must hold indices from 0 to 0, but is \(1,\)"),
        ({}, {"state_angles": [True]}, r"state_angles must hold integer indices"),
        ({}, {"method": "cubic"}, r"method must be one of"),
    ],
)
def test_bad_input_is_named(changes, options, message):
    model = lds.LDS([0, 0], np.eye(2), lambda s: s, np.eye(2), jnp.sum, 1)
    with pytest.raises(ValueError, match=message):
        nonlinear.filter(model.replace(**changes), np.ones(4), **options)


@pytest.mark.old_jax
def test_a_changed_derivative_rule_is_seen():
    def variance(slope):
        sense = jax.custom_jvp(lambda state: 1 * state)
        sense.defjvp(lambda primals, tangents: (sense(*primals), slope * tangents[0]))
        return nonlinear.filter(lds.LDS(0, 1, 1, 0, sense, 1), [2], method="extended").covs.item()

    assert [variance(1), variance(2)] == pytest.approx([1 / 2, 1 / 5])
