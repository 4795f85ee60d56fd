"""Users' functions and classes come from `like`, and their arrays from the file."""

import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax.tree_util import Partial

import probjax as pj
from tests.saving.comparing import assert_same, filled, round_trip
from tests.saving.specimens import SMALL_RUN

KEY = jax.random.key(0)


class Exponential(pj.hmm.Emission):
    rates: jax.Array
    unit: str = dataclasses.field(default="s", metadata={"static": True})


class Params(NamedTuple):
    slope: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weights: jax.Array
    stride: int = dataclasses.field(metadata={"static": True})


def scaled(factor, state):
    return factor * state


def drift(state):
    return state


def nonlinear(factor):
    return pj.lds.LDS(factor, 1, drift, 1, Partial(scaled, jnp.asarray(factor)), 1)


def chain(rate):
    return pj.hmm.HMM([1], [[1]], Exponential([rate], f"{rate} s"))


@pytest.mark.old_jax
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (nonlinear, r"value.transition.func is your own drift"),
        (chain, r"value.emission is your own Exponential with the parts \['rates', 'unit'\]"),
        (lambda x: {"p": [Params(x)]}, r"value\['p'\]\[0\] is your own Params"),
        (lambda x: Layer(jnp.asarray(x), 2), "value is your own Layer"),
        (lambda x: pj.particle.World(drift, drift, Partial(scaled, x)), "value.initial.func"),
    ],
)
def test_like_supplies_code_and_no_numbers(tmp_path, make, message):
    round_trip(tmp_path, make(2.0), like=make(3.0))
    with pytest.raises(ValueError, match=f"saved: {message}.*like="):
        pj.load(tmp_path / "saved")
    with pytest.raises(ValueError, match=f"saved: {message}"):
        pj.load(tmp_path / "saved", like=pj.envs.CartPole())


def test_a_wrapped_partial(tmp_path):
    model = pj.lds.LDS(0, 1, functools.partial(scaled, 2), 1, 1, 1)
    assert round_trip(tmp_path, model, like=model).transition(3) == 6


def test_like_cannot_change_a_static_field(tmp_path):
    pj.save(tmp_path / "saved", Layer(jnp.ones(1), 2))
    with pytest.raises(ValueError, match=r"value.stride was saved as 2, but like has 3"):
        pj.load(tmp_path / "saved", like=Layer(None, 3))


@pytest.mark.parametrize("kind", ["module", "pair", "activation"])
def test_networks(tmp_path, kind):
    network = {
        "module": lambda: eqx.nn.MLP(4, 2, 2, 1, key=KEY),
        "pair": lambda: (lambda key, x: {"w": jnp.ones((2, 4))}, lambda p, x: p["w"] @ x),
        "activation": lambda: pj.rl.MLP((2,), drift),
    }[kind]()
    like = jax.eval_shape(
        lambda: pj.rl.reinforce(KEY, pj.envs.CartPole(), 4, network=network, **SMALL_RUN)
    )
    loaded = round_trip(tmp_path, filled(like), like=like)
    assert jax.eval_shape(loaded.policy, KEY, jnp.ones(4)).shape == ()
    with pytest.raises(ValueError, match="like="):
        pj.load(tmp_path / "saved")


def test_gymnax(tmp_path):
    env, params = pytest.importorskip("gymnax").make("CartPole-v1")
    heavy = pj.envs.from_gymnax(env, params.replace(gravity=20.0))
    pj.save(tmp_path / "saved", heavy)
    assert_same(pj.load(tmp_path / "saved", like=pj.envs.from_gymnax(env, params)), heavy)
