"""A file that cannot be loaded whole gets a ValueError with its name and the cause."""

import contextlib
import copy
import io
import json
import pickle
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import probjax as pj
from probjax._saving.format import MANIFEST, VERSION
from tests.saving.comparing import assert_same

ARRAY = {"kind": "array", "index": 0, "as": "numpy"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bad.npz"


def refused(path, cause):
    with pytest.raises(ValueError, match=f"cannot load .*bad.npz: .*{cause}"):
        pj.load(path)


@contextlib.contextmanager
def unless_refused():
    try:
        yield
    except ValueError as error:
        if not str(error).startswith("cannot load"):
            raise


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def write(path, value, *members, version=VERSION, compression=zipfile.ZIP_STORED):
    text = value if isinstance(value, bytes) else json.dumps({"version": version, "value": value})
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr(MANIFEST, text)
        for index, member in enumerate(members):
            archive.writestr(f"{index}.npy", member)


def record(name, **fields):
    return {"kind": "record", "name": name, "fields": fields}


@pytest.mark.old_jax
def test_every_cut_and_every_flipped_byte(path):
    value = pj.hmm.Poisson([1, 2])
    pj.save(path, value)
    whole = path.read_bytes()
    for i in range(len(whole)):
        path.write_bytes(whole[:i])
        refused(path, "damaged" if i else "empty")
        for mask in (0x01, 0x80):
            path.write_bytes(whole[:i] + bytes([whole[i] ^ mask]) + whole[i + 1 :])
            # Some bytes, such as dates, mean nothing.
            with unless_refused():
                assert_same(pj.load(path), value)


def test_foreign_files(path):
    for content, cause in [
        (pickle.dumps(1), "pickle"),
        (npy(1), "not an .npz"),
        (b"a,b", "not an"),
    ]:
        path.write_bytes(content)
        refused(path, f"not written by probjax.save.*{cause}")
    np.savez(path, x=np.ones(2))
    refused(path, "not written by probjax.save")
    write(path, ARRAY, npy(np.array([None])))
    refused(path, "pickled objects")
    write(path, ARRAY, npy(np.zeros(10**5)), compression=zipfile.ZIP_DEFLATED)
    refused(path, "compressed")


def test_a_newer_version(path):
    write(path, {"kind": "novel"}, version=VERSION + 1)
    refused(path, f"version {VERSION + 1}.*upgrade probjax")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (record("pathlib.Path"), "unknown class, 'pathlib.Path'"),
        (record("optax.adam"), "unknown class"),
        ({"kind": "function", "name": "print"}, "unknown function"),
        (record("hmm.Poisson"), "Poisson at value lacks its field 'rates'"),
        (record("hmm.Poisson", rates=1, more=2), "unknown field 'more'"),
        ({"kind": "list", "items": [ARRAY, ARRAY]}, "used twice"),
        (ARRAY | {"index": 1}, "1.npy is missing"),
        (ARRAY | {"as": "key", "impl": "novel"}, "cannot make the 'novel' key"),
        (ARRAY | {"dtype": "bfloat16"}, "cannot have dtype"),
        (None, "does not mention '0.npy'"),
        ({"kind": "dict", "keys": [1, 1], "items": [ARRAY, 2]}, "key of its own"),
        (b"{", MANIFEST),
        (b"[]", "lacks a valid 'version'"),
        pytest.param(b"[" * 10**6, "nested too deeply", id="brackets"),
    ],
)
def test_a_wrong_manifest(path, value, cause):
    write(path, value, npy(np.ones(2, "uint32")))
    refused(path, cause)


def test_deep_nesting(path):
    value = None
    for _ in range(101):
        value = {"kind": "list", "items": [value]}
    write(path, value)
    refused(path, "nested more than 100 deep")


@pytest.mark.parametrize("shape", [(10**12,), (2**62, 4), (-1,), (1,)])
def test_a_header_that_claims_another_size(path, shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    write(path, ARRAY, stream.getvalue() + bytes(8))
    refused(path, "claims to be float32.*has 8 bytes")


def test_an_index_that_claims_a_huge_member(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(MANIFEST, "{}")
        archive.filelist[0].compress_size = archive.filelist[0].file_size = 2**40
    refused(path, "more than it has")


def test_no_wrong_entry_gives_another_error(path):
    value = [pj.hmm.Poisson([1]), {"a": range(2)}, jax.tree.structure([1]), jax.random.key(0)]
    pj.save(path, [*value, jax.tree_util.Partial(jnp.tanh, 1), jnp.ones(1, jnp.bfloat16)])
    with zipfile.ZipFile(path) as archive:
        manifest, *members = map(archive.read, archive.namelist())

    def changed(node):
        for key in range(len(node)) if isinstance(node, list) else node:
            inner = changed(node[key]) if isinstance(node[key], list | dict) else ()
            for other in (None, 0, "jax", [], {}, {"kind": "list", "items": [1]}, *inner):
                new = copy.copy(node)
                new[key] = other
                yield new

    for wrong in changed(json.loads(manifest)):
        write(path, json.dumps(wrong).encode(), *members)
        with unless_refused():
            pj.load(path)
