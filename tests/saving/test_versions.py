"""Old files must load for ever, so the format changes only together with its version."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import probjax as pj
from probjax._core.pytree import Pytree
from probjax._saving import names
from probjax._saving.format import MANIFEST, VERSION
from probjax._saving.parts import fields_of
from tests.saving.comparing import assert_same, round_trip
from tests.saving.specimens import fixture_path, leaves, two_states

# Base classes, and what exists only during a call.
NEVER_RETURNED = {"Additive", "Model", "Emission", "_Normal", "Env", "BuiltIn", "_Mechanism"}
NEVER_RETURNED |= {"Training", "Policy", "Blueprint", "Slots"}


def subclasses(cls):
    return {x for child in cls.__subclasses__() for x in {child} | subclasses(child)}


def test_every_class_of_the_library_is_in_the_table():
    def is_ours(cls):
        # The examples in docstrings claim a module too, but are not found in it.
        module = sys.modules.get(cls.__module__)
        return cls.__module__.startswith("probjax.") and getattr(module, cls.__name__, 0) is cls

    left_out = set(filter(is_ours, subclasses(Pytree))) - set(names.CLASSES.values())
    assert {cls.__name__ for cls in left_out} == NEVER_RETURNED
    assert len(set(names.CLASSES.values())) == len(names.CLASSES)


def test_the_classes_and_their_fields_are_those_of_this_version():
    saved = {}

    def note(node):
        if node.get("kind") == "record" and node["name"] in names.CLASSES:
            saved[node["name"]] = list(node["fields"])
        return node

    with np.load(fixture_path(VERSION)) as archive:
        json.loads(archive[MANIFEST], object_hook=note)
    now = {name: list(fields_of(cls)) for name, cls in names.CLASSES.items()}
    assert now == saved, "raise VERSION, keep reading the old form, and add a fixture"


def test_the_functions_and_optax_states_are_those_of_this_version():
    value = pj.load(fixture_path(VERSION))
    assert (value["functions"], set(value["optax"])) == (names.FUNCTIONS, names.OPTAX_STATES)
    assert all(names.of_class(names.class_named(name)) == name for name in names.OPTAX_STATES)


@pytest.mark.old_jax
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_version_loads_and_saves_again(version, tmp_path):
    value = pj.load(fixture_path(version))
    round_trip(tmp_path, value)
    assert_same(value["leaves"], leaves())
    assert_same(value["mdp"][0], two_states())
    assert_same(value["envs"][:2], [pj.envs.CartPole(), pj.envs.Pendulum()])
    assert value["mdp"][1].policy.tolist() == [1, 0]
    np.testing.assert_allclose(value["mdp"][1].values, [1, 2], rtol=1e-4)
    assert value["radar"].emission(jnp.array([6, 4, 0, 0]))[0] == 5


def test_the_fixture_is_written_again_byte_for_byte(tmp_path):
    pj.save(tmp_path / "again", pj.load(fixture_path(VERSION)))
    with np.load(tmp_path / "again") as again, np.load(fixture_path(VERSION)) as fixture:
        assert again.zip.namelist() == fixture.zip.namelist()
        assert all(again.zip.read(name) == fixture.zip.read(name) for name in again.zip.namelist())


def test_runs_of_version_1_can_act_and_be_resumed():
    value, key = pj.load(fixture_path(1)), jax.random.key(0)
    assert value["dqn"].policy(key, 0) in (0, 1)
    for name, agent in {"q_learning": pj.rl.q_learning, "dqn": pj.rl.dqn}.items():
        options = {"buffer_size": 4, "num_envs": 2} if name == "dqn" else {}
        run = jax.eval_shape(
            lambda old, agent=agent, more=options: agent(
                key, value["table"], 4, resume=old, **more
            ),
            value[name],
        )
        assert type(run) is type(value[name])


def test_another_process_loads_and_saves_sharded_values(tmp_path):
    program = """
import sys, jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
import probjax as pj
old = pj.load(sys.argv[1])
mesh = jax.make_mesh((2,), ("states",))
split = jax.sharding.NamedSharding(mesh, jax.P("states"))
model = old["mdp"][0]
with jax.set_mesh(mesh):
    pj.save(sys.argv[2], [model.replace(rewards=jax.device_put(model.rewards, split)), old])
"""
    command = [sys.executable, "-c", program, fixture_path(1), tmp_path / "sharded"]
    subprocess.run(command, check=True, cwd=Path(pj.__file__).parents[1])
    assert_same(pj.load(tmp_path / "sharded"), [two_states(), pj.load(fixture_path(1))])
