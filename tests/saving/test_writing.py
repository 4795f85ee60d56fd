"""A save either succeeds, or changes nothing."""

import errno
import os
import stat

import jax
import numpy as np
import pytest

import probjax as pj


@pytest.fixture
def old(tmp_path):
    """A file that must be as it was after the test, with nothing beside it."""
    path = tmp_path / "old"
    pj.save(path, [np.arange(3)])
    before = path.read_bytes()
    yield path
    assert path.read_bytes() == before
    assert os.listdir(tmp_path) == ["old"]


@pytest.mark.parametrize("name", ["model", "model.v2", "é è.npz"])
def test_the_path_is_used_as_given(tmp_path, name):
    pj.save(str(tmp_path / name), 1)
    assert os.listdir(tmp_path) == [name]
    assert pj.load(tmp_path / name) == pj.load(str(tmp_path / name)) == 1


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        pj.save(pipe, [np.ones(1), np.ones(2)])
        (tmp_path / "copy").write_bytes(reader.read())
    assert pipe.is_fifo()
    assert pj.load(tmp_path / "copy")[1].tolist() == [1, 1]


def test_links_and_permissions_are_kept(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    pj.save(link, 1)
    assert link.is_symlink()
    assert (pj.load(target), stat.S_IMODE(target.stat().st_mode)) == (1, 0o600)


@pytest.mark.parametrize("step", ["numpy.lib.format.write_array", "os.fsync", "os.replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failure_keeps_the_old_file(old, monkeypatch, step, error):
    def fail(*_, **__):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(step, fail)
        with pytest.raises(type(error)):
            pj.save(old, np.ones(9))


@pytest.mark.old_jax
@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_tracers_are_refused(old, transform):
    with pytest.raises(TypeError, match=r"value\[1\].discount: it is traced"):
        transform(lambda x: pj.save(old, [1, pj.mdp.MDP([[[1]]], [1], x)]))(0.5)


@pytest.mark.parametrize(
    "value",
    [
        {1},
        object(),
        np.array([None]),
        np.ma.array([1], mask=True),
        np.zeros(1, "i,i"),
        {object(): 1},
        jax.ShapeDtypeStruct((), "float32"),
    ],
)
def test_data_that_would_be_lost_is_refused(old, value):
    with pytest.raises(TypeError, match=r"cannot save value\['x'\]"):
        pj.save(old, {"x": value})


def test_what_is_too_deep_to_load_is_not_saved(old, tmp_path_factory):
    value = 1
    for _ in range(100):
        value = {"a": value}
    deepest = tmp_path_factory.mktemp("deep") / "deepest"
    pj.save(deepest, value)
    assert pj.load(deepest) == value
    loop = []
    loop.append(loop)
    for bad in ([value], loop):
        with pytest.raises(ValueError, match="nested more than 100 deep"):
            pj.save(old, bad)


def test_bad_paths(old):
    with pytest.raises(TypeError, match="path must be a str or a Path, not CartPole"):
        pj.save(pj.envs.CartPole(), old)
    with pytest.raises(FileNotFoundError, match="absent/model"):
        pj.save(old.parent / "absent" / "model", 1)
    with pytest.raises(NotADirectoryError, match="old/model"):
        pj.save(old / "model", 1)
    with pytest.raises(IsADirectoryError):
        pj.save(old.parent, 1)
    with pytest.raises(FileNotFoundError):
        pj.load(old.parent / "absent")
