"""What every environment promises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probjax import envs
from probjax.problems import tiger
from tests.envs.episodes import KEY, keys
from tests.envs.mocks import Five
from tests.models import random_lds, random_mdp
from tests.support import assert_close, compiler_events

SOURCE = Five()
BUILDERS = {
    "cart pole": envs.CartPole,
    "pendulum": envs.Pendulum,
    "mdp": lambda: envs.from_mdp(random_mdp(np.random.default_rng(0)), np.full(6, 1 / 6)),
    "symbols": lambda: envs.from_pomdp(tiger()),
    "beliefs": lambda: envs.from_pomdp(tiger(), observe="belief"),
    "lds": lambda: envs.from_lds(random_lds(np.random.default_rng(0), k=1)),
    "deep sea": lambda: envs.DeepSea(KEY, 1, noisy=True),
    "gymnax": lambda: envs.from_gymnax(SOURCE),
}
each_env = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


def types(tree):
    return jax.tree.flatten(jax.tree.map(jax.typeof, tree))


def first_step(env, key):
    first = env.reset(key)
    return first, env.step(key, first[1], 1)


@pytest.mark.old_jax
@each_env
def test_plain_jitted_and_vmapped_calls_agree_and_compile_once(build):
    env, several = build(), keys(2)
    plain = [first_step(env, key) for key in several]
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), env)
    batched = jax.jit(jax.vmap(first_step))(stack, jax.random.key_data(several))
    assert_close(batched, jax.tree.map(lambda *leaves: np.stack(leaves), *plain), 1e-6)

    first, outcome = plain[0]
    assert types(first) == types(outcome[:2])
    assert [(x.dtype, x.shape) for x in outcome[2:]] == [("float32", ()), *[(bool, ())] * 2]
    again = build()
    with compiler_events() as events:
        first_step(again, KEY)
    assert events == []


@each_env
def test_float64_draws_the_same_with_more_digits(build, request):
    single = first_step(build(), KEY)
    request.getfixturevalue("float64")
    double = first_step(build(), KEY)
    assert_close(single, double, 1e-5)
    assert {x.dtype.name for x in jax.tree.leaves(double) if x.dtype.kind == "f"} == {"float64"}
    assert types(double[0]) == types(double[1][:2])
