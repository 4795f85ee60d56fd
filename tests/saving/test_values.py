"""What is saved comes back as it was."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import probjax as pj
from tests.calls import calls
from tests.calls_learning import runs
from tests.saving.comparing import assert_same, filled, round_trip
from tests.saving.specimens import SMALL_RUN, leaves, two_states

KEY = jax.random.key(0)


def test_the_result_of_every_kernel(tmp_path):
    for kernel, (arguments, options, shapes) in calls().items():
        # Tracing is slow, and these give one array, or the same as `em`.
        if len(shapes) == 1 or kernel.__name__ == "fit":
            continue
        round_trip(
            tmp_path, filled(jax.eval_shape(functools.partial(kernel, **options), *arguments))
        )


def test_the_result_of_every_agent(tmp_path):
    for run, arguments in runs().values():
        round_trip(tmp_path, filled(jax.eval_shape(run, arguments)))


@pytest.mark.old_jax
def test_every_kind_of_leaf(tmp_path):
    grid = np.arange(6).reshape(2, 3)
    odd = [grid.T, grid[:, ::2], grid.astype(">i2"), np.zeros((0, 3)), np.array(1.0), np.str_("a")]
    odd += [np.datetime64("2020-01-01"), grid.T.astype(jnp.bfloat16), jnp.bfloat16.dtype.type(1)]
    odd += [jnp.ones(2, dtype) for dtype in (bool, "float16", "complex64", jnp.float8_e5m2, "int4")]
    round_trip(tmp_path, [leaves(), odd, jax.random.split(KEY, (2, 3)), jnp.asarray(1j)])
    assert list(round_trip(tmp_path, {"b": 1, "a": 2})) == ["b", "a"]
    assert round_trip(tmp_path, None) is None


@pytest.mark.old_jax
def test_a_loaded_value_does_not_recompile(tmp_path):
    traces = []
    use = jax.jit(lambda value: traces.append(1))
    value = two_states(), jnp.asarray(1.0), jnp.full(2, 1), KEY, pj.problems.range_bearing_radar()
    use(value)
    use(round_trip(tmp_path, value))
    assert len(traces) == 1


@pytest.mark.old_jax
def test_constants_that_pass_through_a_transformation(tmp_path):
    slope = jax.grad(lambda model: model.discount, allow_int=True)(two_states())
    value = [slope, *map(jax.lax.stop_gradient, (np.ones(2), 0.1, 1))]
    pj.save(tmp_path / "saved", value)
    for new, old in zip(*map(jax.tree.leaves, (pj.load(tmp_path / "saved"), value)), strict=True):
        assert jax.typeof(new) == jax.typeof(old)
        assert jax.typeof(old).dtype == jax.dtypes.float0 or jnp.array_equal(new, old)


def test_stacks_and_axes_are_not_converted(tmp_path):
    stack = jax.vmap(lambda g: pj.envs.Pendulum(gravity=g, max_steps=7))(jnp.arange(3.0))
    assert round_trip(tmp_path, [stack, pj.mdp.MDP(None, None, 0)])[0].max_steps == 7


@pytest.mark.old_jax
@pytest.mark.parametrize("dtype", ["float64", "int64", "uint64", "complex128"])
def test_64_bits_are_never_narrowed(tmp_path, dtype):
    with jax.enable_x64():
        round_trip(tmp_path, {"wide": jnp.ones(2, dtype), "weak": jnp.asarray(0.1)})
    with pytest.raises(ValueError, match=rf"saved: value\['wide'\] is {dtype}.*jax_enable_x64"):
        pj.load(tmp_path / "saved")
    round_trip(tmp_path, np.ones(2, dtype))


def test_32_bits_are_never_widened(tmp_path):
    value = round_trip(tmp_path, [two_states(), jnp.asarray(0.1)])
    with jax.enable_x64():
        assert_same(pj.load(tmp_path / "saved"), value)


def test_constants_are_saved_and_loaded_inside_jit(tmp_path):
    value = KEY, jnp.asarray(1.0), two_states()
    loaded = []
    jax.jit(lambda: pj.save(tmp_path / "saved", value))()
    jax.jit(lambda: loaded.append(pj.load(tmp_path / "saved")))()
    assert_same(loaded, [value])


def test_optimizer_states(tmp_path):
    schedule = optax.linear_schedule(1, 0, 9)
    optimizers = [optax.adamw(schedule), optax.sgd(1, 0.9), optax.rmsprop(1), optax.adafactor(1)]
    optimizers += [
        optax.inject_hyperparams(optax.adam)(1.0),
        optax.apply_if_finite(optax.lion(1), 2),
    ]
    optimizers += [optax.MultiSteps(optax.adagrad(1), 2), optax.masked(optax.adam(1), {"w": False})]
    for optimizer in optimizers:
        round_trip(tmp_path, filled(jax.eval_shape(optimizer.init, {"w": jnp.ones(2)})))


def test_a_loaded_run_acts_and_goes_on_as_the_original(tmp_path):
    env, network = pj.envs.from_mdp(two_states(), [1, 0], max_steps=3), pj.rl.MLP((2,), jax.nn.relu)
    train = functools.partial(pj.rl.reinforce, KEY, env, 8, planned_steps=16, **SMALL_RUN)
    run = train(network=network)
    loaded = round_trip(tmp_path, run)
    assert loaded.policy(KEY, 1) == run.policy(KEY, 1)
    assert_same(train(resume=loaded), train(resume=run))
