import gymnasium
import jax
import numpy as np
import pytest
from scipy import stats

from probjax.envs import CartPole, Pendulum, State
from tests.envs.episodes import KEY, episodes, keys, play
from tests.support import derivatives, differences

OTHER_CART = (
    CartPole(3.7, 2, 0.3, 0.25, 6, 0.03, 0.2, 0.5),
    {
        "gravity": 3.7,
        "total_mass": 2.3,
        "masspole": 0.3,
        "length": 0.25,
        "polemass_length": 0.075,
        "force_mag": 6,
        "tau": 0.03,
        "x_threshold": 0.2,
        "theta_threshold_radians": 0.5,
    },
)
OTHER_PENDULUM = (
    Pendulum(4, 0.5, 1.5, 3, 2, 0.1),
    {"g": 4, "m": 0.5, "l": 1.5, "max_torque": 3, "max_speed": 2, "dt": 0.1},
)


def gymnasium_steps(name, settings, states, actions):
    """Gymnasium's observation, reward and ending after one step from each state."""
    theirs = gymnasium.make(name).unwrapped
    vars(theirs).update(settings)
    outcomes = []
    for state, action in zip(states, actions, strict=True):
        theirs.state, theirs.steps_beyond_terminated = np.asarray(state, float), None
        outcomes.append(theirs.step(action)[:3])
    return map(np.array, zip(*outcomes, strict=True))


@pytest.mark.parametrize(("env", "settings"), [(CartPole(), {}), OTHER_CART])
def test_cart_pole_follows_gymnasium(env, settings):
    actions = np.random.default_rng(0).integers(2, size=(40, 60))
    run = episodes(env, actions)
    live = run.terminated.cumsum(1) - run.terminated == 0
    seen, paid, ended = gymnasium_steps(
        "CartPole-v1", settings, run.states.value[:, :-1][live], actions[live]
    )
    np.testing.assert_allclose(run.observations[:, 1:][live], seen, rtol=0, atol=1e-6)
    np.testing.assert_array_equal(run.rewards[live], paid)
    np.testing.assert_array_equal(run.terminated[live], ended)
    assert ended.sum() > 30


def test_cart_pole_ends_at_either_edge_and_either_angle():
    edges = np.array([[2.4, 0, 0, 0], [0, 0, np.radians(12), 0]])
    values = np.concatenate([edges * factor for factor in (0.999, -0.999, 1.001, -1.001)])
    ended = jax.vmap(lambda value: CartPole().step(KEY, State(value, 0), 0)[3])(values)
    assert ended.tolist() == [False] * 4 + [True] * 4


@pytest.mark.parametrize(("env", "settings"), [(Pendulum(), {}), OTHER_PENDULUM])
def test_pendulum_follows_gymnasium(env, settings):
    rng = np.random.default_rng(0)
    actions = rng.normal(size=(10, 200, 1)) + rng.uniform(-4, 4, (10, 1, 1))
    run = episodes(env, actions)
    seen, paid, _ = gymnasium_steps(
        "Pendulum-v1", settings, run.states.value[:, :-1].reshape(-1, 2), actions.reshape(-1, 1)
    )
    np.testing.assert_allclose(run.observations[:, 1:].reshape(-1, 3), seen, rtol=0, atol=2e-6)
    np.testing.assert_allclose(run.rewards.ravel(), paid, rtol=1e-6, atol=1e-6)
    assert not run.terminated.any()
    assert np.abs(seen[:, 2]).max() == env.max_speed
    assert np.abs(actions).max() > env.action_bounds[1][0] == env.max_torque


@pytest.mark.parametrize(
    ("env", "name", "action", "widths"),
    [(CartPole(), "CartPole-v1", 0, [0.05] * 4), (Pendulum(), "Pendulum-v1", [0.0], [np.pi, 1])],
)
def test_starts_and_time_limits_are_gymnasiums(env, name, action, widths):
    starts = np.asarray(jax.vmap(env.reset)(keys(5000))[1].value) / widths
    assert np.abs(starts).max() <= 1
    assert stats.kstest(starts, stats.uniform(-1, 2).cdf).pvalue.min() > 1e-3
    assert np.abs(np.corrcoef(starts.T) - np.eye(len(widths))).max() < 0.06
    limit = gymnasium.spec(name).max_episode_steps
    times = np.arange(limit)
    cut = jax.vmap(lambda time: env.step(KEY, State(starts[0], time), action)[4])(times)
    assert np.flatnonzero(cut).tolist() == [limit - 1]


def test_pendulums_derivatives_match_differences(float64):
    torques, direction = np.random.default_rng(0).normal(size=(2, 12, 1))

    def total(t):
        env = Pendulum(gravity=10 + t, mass=1 - t, length=1 + t)
        return play(env, KEY, 1.5 * torques + t * direction).rewards.sum()

    np.testing.assert_allclose(derivatives(total), differences(total), rtol=1e-5)


def test_a_torque_at_its_limit_keeps_its_derivative():
    def speed(torque):
        return Pendulum().step(KEY, State([0, 0], 0), torque)[0][2]

    slopes = jax.vmap(jax.grad(speed))(np.array([-2, 2, 2.1]))
    np.testing.assert_allclose(slopes, [0.15, 0.15, 0], rtol=1e-6)


def test_bad_input_is_refused():
    cart, resting = CartPole(), State(np.zeros(4), 0)
    with pytest.raises(ValueError, match=r"env\.pole_mass must be positive"):
        CartPole(pole_mass=-1).reset(KEY)
    with pytest.raises(ValueError, match=r"env\.force has shape \(2,\)"):
        CartPole(force=[1, 2]).reset(KEY)
    with pytest.raises(ValueError, match="max_steps must be an integer of at least 1"):
        CartPole(max_steps=0)
    with pytest.raises(ValueError, match="action must hold indices from 0 to 1"):
        cart.step(KEY, resting, 2)
    with pytest.raises(ValueError, match=r"state\.value has shape \(2,\)"):
        cart.step(KEY, State([0, 0], 0), 0)
    with pytest.raises(TypeError, match="state must be of type State"):
        cart.step(KEY, np.zeros(4), 0)
    with pytest.raises(ValueError, match=r"action has shape \(2,\)"):
        Pendulum().step(KEY, State([0, 0], 0), [1, 1])
