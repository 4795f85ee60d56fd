import re
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given, settings

from probjax import pomdp
from probjax.pomdp._files import limits
from tests.pomdp.file_samples import CELLAR, read_text
from tests.reference.pomdp import dense
from tests.support import seeds


def assert_refused(text, line, cause, **options):
    with pytest.raises(ValueError, match=rf"sample\.pomdp, line {line}: .*{re.escape(cause)}"):
        read_text(text, **options)


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("air : dry reset", "air : Dry reset", 9, "unknown state 'Dry'"),
        ("T: look", "T: 2", 8, "action '2' is out of range"),
        ("T: look", "T: -1", 8, "unknown action '-1'"),
        ("T: look", "T: " + "9" * 5000, 8, "out of range"),
        ("dry : * : *", "dry : * : 2", 16, "observation '2' is out of range"),
        ("0.2 0.8", "0.2", 12, "too few numbers: the 'O:' of line 12 takes 4, but has 3"),
        ("0.2 0.8", "0.2 0.8\n0", 15, "too many numbers"),
        ("0.2 0.8", "0,2 0,8", 14, "'0,2': use a decimal point"),
        ("0.2 0.8", "0.2 0.7", 14, "'O: look : damp', last written on this line, sums to 0.9"),
        ("0.2 0.8", "0.2 0.8002", 14, "sums to 1.0002"),
        ("0.2 0.8", "0 0", 12, "sums to 0,"),
        ("8 10", "8 10\nT: * : * : dry 0", 18, "'T: look : dry', last written on this line"),
        ("T: air : dry reset", "", 17, "the file ends without the row 'T: air : dry'"),
        ("0.2 0.8", "-0.2 1.2", 14, "'-0.2' is negative"),
        ("0.2 0.8", "20 80", 14, "'20' is above 1"),
        ("8 10", "nan 10", 17, "expected a finite number, but found 'nan'"),
        ("8 10", "8 -inf", 17, "found '-inf'"),
        ("8 10", "8 1_0", 17, "found '1_0'"),
        ("8 10", "8 \N{ARABIC-INDIC DIGIT ONE}", 17, "expected a finite number"),
        ("8 10", "8 1e", 17, "found '1e'"),
        ("8 10", "8 1e999", 17, "too large to be finite"),
        ("8 10", "8 -1e39", 17, "the type of the model ends at 3.4e+38"),
        ("dry damp", "dry damp\ndry", 5, "duplicate name 'dry'"),
        ("dry damp", "dry, damp", 4, "'dry,' is not a name"),
        ("dry damp", "dry reset", 4, "'reset' is reserved"),
        ("dry damp", "dry start", 4, "'start' is reserved"),
        ("look air", "L R", 5, "'R' is reserved"),
        ("look air", "R L", 5, "not reserved"),
        ("dry damp", "0", 4, "at least 1"),
        ("dry damp", "0 1", 4, "at least 1"),
        ("dry damp", "1 2", 4, "expected a keyword after '1', but found '2'"),
        ("values: reward", "discount: 1", 3, "duplicate 'discount:', after that of line 2"),
        ("values: reward", "values: profit", 3, "'reward' or 'cost', not 'profit'"),
        ("discount: 0.9", "discount: 1.1", 2, "above 1"),
        ("discount: 0.9", "discount 0.9", 2, "needs a ':'"),
        ("discount: 0.9", "", 1, "pass discount="),
        ("actions: look air", "", 7, "'actions:' must come before"),
        ("observations: 2", "", 11, "'O:' needs 'observations:'"),
        ("8 10", "8 10\nstates: 2", 18, "'states' is out of place"),
        ("0.25 0.75", "dry\nstart: damp", 8, "'start' is out of place"),
        ("0.25 0.75", "0.25 0.5", 7, "sum to 0.75"),
        ("0.25 0.75", "0.25", 7, "too few numbers"),
        ("start: 0.25 0.75", "start exclude: 0 1", 7, "leave one to start in"),
        ("start: 0.25 0.75", "start exclude:", 7, "must list a state"),
        ("O: look", "OO: look", 12, "'OO:' is not a keyword"),
        ("R: air : dry", "r: air : dry", 16, "'r:' is not a keyword"),
        ("actions:", "horizon: 5\nactions:", 5, "'horizon:' is not a keyword"),
        ("0.25 0.75", "uniform\nE: 1", 8, "'E:' is not a keyword"),
        ("# Is", "Is", 1, "expected a header line"),
        ("O: * uniform", "O: * identity", 11, "'identity' can only stand for"),
        ("air : dry reset", "air reset", 9, "'reset' can only stand for"),
        ("identity", "identity 1", 8, "expected a keyword after 'identity'"),
        ("air : dry reset", "air : dry : dry : 0 1", 9, "too many positions"),
        ("damp : dry 8 10", "", 17, "ends where its state should be"),
        (" : damp : dry 8 10", " 8 10", 17, "at least an action and a state"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_refused_with_its_line_and_cause(old, new, line, cause):
    assert CELLAR.count(old) == 1
    assert_refused(CELLAR.replace(old, new), line, cause)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "the file is empty"),
        ("# nothing\n\n", "the file is empty"),
        ("states: 2", "the file ends without 'actions:'"),
        (CELLAR.encode("utf-16"), "UTF-16"),
        (CELLAR.encode("utf-16-be"), "UTF-16"),
    ],
    ids=range(5),
)
def test_files_with_nothing_to_read(text, cause):
    assert_refused(text, 1, cause)


@pytest.mark.parametrize(
    "header",
    [
        f"states: {limits.MAX_PAIRS + 1}",
        "actions: " + "9" * 5000,
        "observations: 1000000000",
        "states: 1000000 actions: 1000",
        "observations: 1000 states: 100000",
    ],
    ids=range(5),
)
def test_a_huge_header_is_refused_before_anything_is_allocated(header):
    tracemalloc.start()
    try:
        assert_refused(f"discount: 1\n{header}\nT: * identity", 2, "too large")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("entries", "sparse"),
    [
        ("T: * uniform", None),
        ("T: * : * reset", None),
        ("T: * : * : * 1e-5", None),
        ("T: 0 : 5 uniform", None),
        ("T: * identity", False),
        ("T: * : * : * 0 " + " ".join(f"T: * : * : {t} 0.001" for t in range(1000)), None),
    ],
    ids=range(6),
)
def test_a_small_file_cannot_expand_without_limit(entries, sparse):
    text = f"discount: 1 states: 100000 actions: 1 T: * identity\n{entries}"
    assert_refused(text, 2, "too large", sparse=sparse)


def test_a_missing_file_is_reported_as_usual(tmp_path):
    with pytest.raises(FileNotFoundError):
        pomdp.read(tmp_path / "absent.pomdp")


def damaged(rng):
    pieces = re.split(rb"(\s+)", CELLAR.encode())
    spare = [*pieces, *b"-1 1e999 nan 99 0 1 include exclude cost start # \xff \0 . ,".split()]
    for _ in range(rng.integers(1, 4)):
        at, other = rng.integers(len(pieces)), spare[rng.integers(len(spare))]
        choices = [[], [other], [other, b" ", pieces[at]], [pieces[at][:-1], rng.bytes(1)]]
        pieces[at : at + 1] = choices[rng.integers(4)]
    text = b"".join(pieces)
    return text[: rng.integers(len(text))] if rng.random() < 0.2 else text


@settings(max_examples=100)
@given(seeds)
def test_a_damaged_file_is_a_sound_model_or_is_refused_with_a_line(seed):
    rng = np.random.default_rng(seed)
    for text in (damaged(rng) for _ in range(20)):
        try:
            model = read_text(text)
        except ValueError as error:
            line = re.search(r"sample\.pomdp, line (\d+): .", str(error))
            assert line, text
            assert 1 <= int(line[1]) <= max(1, len(text.splitlines()))
            continue
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model))
        beliefs = [model.initial, model.emissions] if isinstance(model, pomdp.POMDP) else []
        for probs in map(np.asarray, [dense(model)[0], *beliefs]):
            assert probs.min() >= 0
            np.testing.assert_allclose(probs.sum(-1), 1, 1e-6)
