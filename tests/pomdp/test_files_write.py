import errno
import os
import re
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings

from probjax import mdp, pomdp
from tests.pomdp.file_samples import CELLAR, read_text
from tests.reference.pomdp import dense
from tests.support import assert_close, seeds

NUMBER = r"\d+(\.\d*)?(e[+-]?\d+)?"
ITEM = r"(\d+|[a-z][\w-]*|\*)"
STRICT_LINE = re.compile(
    rf"(discount|start):( {NUMBER})+|values: reward|(states|actions|observations):( {ITEM})+"
    rf"|[TO]: {ITEM} : {ITEM}( : {ITEM} {NUMBER}|( {NUMBER})+)"
    rf"|R: {ITEM}( : {ITEM}){{2,3}} -?{NUMBER}"
)


def written(model, **names):
    with tempfile.TemporaryDirectory() as folder:
        pomdp.write(Path(folder, "a"), model, **names)
        text = Path(folder, "a").read_text()
    assert all(map(STRICT_LINE.fullmatch, text.splitlines()))
    return text


def random_model(rng):
    def distributions(*shape):
        weights = rng.random(shape) ** 9 * (rng.random(shape) < 0.5)
        weights[..., rng.integers(shape[-1])] += 0.1
        return weights / weights.sum(-1, keepdims=True)

    # Few shapes, because the checks are compiled for each.
    states, actions, observations, width = [(1, 1, 1, 3), (5, 2, 3, 3)][rng.random() < 0.8]
    is_sparse = rng.random() < 0.5
    shape = states, actions, width if is_sparse else states
    transitions = distributions(*shape)
    if is_sparse:
        transitions = mdp.Sparse(rng.integers(states, size=shape), transitions)
    shape = shape[: rng.integers(1, 4)]
    rewards = rng.normal(size=shape) * 10.0 ** rng.integers(-20, 20) * (rng.random(shape) < 0.8)
    if rng.random() < 0.4:
        return mdp.MDP(transitions, rewards, rng.random())
    emissions = distributions(*(actions, states, observations)[rng.integers(2) :])
    return pomdp.POMDP(distributions(states), transitions, emissions, rewards, rng.random())


@pytest.mark.parametrize("x64", [False, True])
@settings(max_examples=60)
@given(seeds)
def test_what_is_written_is_read_back(x64, seed):
    with jax.enable_x64(x64):
        model = random_model(np.random.default_rng(seed))
        is_sparse = isinstance(model.transitions, mdp.Sparse)
        names = [f"s-{s}" for s in range(len(model.rewards))] if seed % 2 else None
        back = read_text(written(model, states=names), sparse=is_sparse)
        assert_close(read_text(written(back), sparse=is_sparse), back, 0)
    assert type(back) is type(model)
    assert_close(back.discount, model.discount, 0)
    tolerance = 1e-14 if x64 else 1e-6
    (transitions, paid), (want_transitions, want_paid) = dense(back), dense(model)
    assert_close(transitions, want_transitions, tolerance * is_sparse)
    if isinstance(model, pomdp.POMDP):
        emissions = np.broadcast_to(model.emissions, back.emissions.shape)
        assert_close((back.initial, back.emissions), (model.initial, emissions), 0)
        paid, want_paid = paid.sum(-1), want_paid.sum(-1)
    scale = np.abs(np.asarray(model.rewards)).max()
    np.testing.assert_allclose(paid, want_paid, rtol=0, atol=tolerance * scale)


def test_the_text_has_names_short_digits_and_rows_that_sum_to_one():
    model = pomdp.POMDP(
        [1.00005, -0.0], [[[0.1, 0.9]], [[0, 0.99995]]], [[1, 0], [0.3, 0.7]], [1e-9, 0], 0.95
    )
    assert written(model, states=np.array(["lo", "hi"]), observations=range(2)).splitlines() == [
        "discount: 0.95",
        "values: reward",
        "states: lo hi",
        "actions: 1",
        "observations: 2",
        "start: 1.0 0",
        "T: 0 : lo 0.1 0.9",
        "T: 0 : hi : hi 1.0",
        "O: * : lo : 0 1.0",
        "O: * : hi 0.3 0.7",
        "R: 0 : lo : * : * 1e-09",
    ]


STAY = [[[1, 0], [1, 0]], [[0, 1], [0, 1]]]
IDLE = mdp.MDP(STAY, [1, 2], 0.5)


@pytest.mark.parametrize(
    ("model", "names", "cause"),
    [
        (IDLE.replace(rewards=[[0, -np.inf], [0, 0]]), {}, "model.rewards must be finite"),
        (IDLE.replace(rewards=[0, np.nan]), {}, "model.rewards must be finite"),
        (IDLE.replace(transitions=[STAY] * 3), {}, "model.transitions has shape"),
        (IDLE.replace(transitions=np.ones((2, 2, 2))), {}, "sum to 1"),
        (IDLE.replace(discount=2), {}, "model.discount"),
        (pomdp.POMDP([1, 1], STAY, np.eye(2), [1, 2], 0.5), {}, "model.initial"),
        (IDLE, {"states": ["a"]}, "must have 2 names"),
        (IDLE, {"states": "ab"}, "sequence of 2 names"),
        (IDLE, {"states": ["a", "a"]}, "duplicate name"),
        (IDLE, {"states": ["a", "b c"]}, "not a name"),
        (IDLE, {"actions": ["L", "R"]}, "'R' is reserved"),
        (IDLE, {"observations": ["a"]}, "an MDP has none"),
    ],
)
def test_a_bad_model_or_name_is_refused_before_the_file_is_touched(tmp_path, model, names, cause):
    with pytest.raises(ValueError, match=cause):
        pomdp.write(tmp_path / "a", model, **names)
    assert not list(tmp_path.iterdir())


def test_only_concrete_models_are_written(tmp_path):
    with pytest.raises(TypeError, match="POMDP or MDP, not str"):
        pomdp.write(IDLE, "a")
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda model: pomdp.write(tmp_path / "a", model))(IDLE)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left")

    (tmp_path / "kept").write_text(CELLAR)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*kept"):
        pomdp.write(tmp_path / "kept", IDLE)
    assert [path.read_text() for path in tmp_path.iterdir()] == [CELLAR]
    with pytest.raises(FileNotFoundError, match="absent"):
        pomdp.write(tmp_path / "absent" / "a", IDLE)


@pytest.mark.skipif(os.name != "posix", reason="needs links and permission bits")
def test_links_and_permissions_survive(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    pomdp.write(tmp_path / "link", IDLE)
    assert (tmp_path / "file").read_text() == written(IDLE)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600
