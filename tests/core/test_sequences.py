"""Padding, and what the kernels of sequences refuse."""

import re

import jax
import numpy as np
import pandas as pd
import pytest

import probjax as pj
from probjax import hmm, lds

KEY = jax.random.key(0)
COIN = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], hmm.Categorical([[0.5, 0.5], [0.9, 0.1]]))
COUNTS, LEVELS = (
    COIN.replace(emission=emission)
    for emission in (hmm.Poisson([1, 5]), hmm.Gaussian([0, 3], [1, 1]))
)
WALK = lds.LDS(0, 1, 1, 1, 1, 1)
BATCH = np.ones((2, 3))


def test_pad_marks_the_padding_as_missing():
    batch, lengths = pj.pad(
        [pd.DataFrame({"a": [1, 2], "b": [3, None]}), np.zeros((0, 2)), [[5, 6]]]
    )
    nan = np.nan
    want = [[[1, 3], [2, nan]], [[nan, nan], [nan, nan]], [[5, 6], [nan, nan]]]
    np.testing.assert_array_equal(batch, want)
    assert lengths.tolist() == [2, 0, 1]
    assert pj.pad(x for x in ([True], [0, 2]))[0].tolist() == [[1, -1], [0, 2]]


BAD_CALLS = {
    "sequences[1] has shape (1, 3), but must have shape [T, 2]": lambda: pj.pad(
        [[[1, 2]], [[1, 2, 3]]]
    ),
    "sequences must hold at least one step": lambda: pj.pad([]),
    "sequences has detail that float32 would erase": lambda: pj.pad([1_700_000_000 + np.arange(9)]),
    "the same columns": lambda: pj.pad(
        [pd.DataFrame([[1, 2]], columns=list(c)) for c in ("ab", "ba")]
    ),
    "stats.emission has shapes [(2, 2)]": lambda: hmm.m_step(COUNTS, hmm.e_step(COIN, [0])),
    "lengths has shape (3,), but must have shape [B] = (2,)": lambda: lds.em(
        WALK, BATCH, lengths=[1, 2, 3]
    ),
    "lengths[1] is 4": lambda: hmm.bic(COIN, BATCH, lengths=[1, 4]),
    "lengths must not all be zero": lambda: hmm.bic(COIN, BATCH, lengths=[0, 0]),
    "observations[1, 0] is 2": lambda: hmm.bic(COIN, BATCH * [[1], [2]], lengths=[3, 1]),
    "[B, T, ...], as lengths is given": lambda: hmm.em(COIN, [0, 1, 1], lengths=[1, 2]),
    "weights has shape (3,), but must have shape [B] = (1,)": lambda: lds.em(
        WALK, [1, 2, 3], weights=[1, 1, 1]
    ),
    "[T, m] or [B, T, m] with m = 1": lambda: lds.em(WALK, BATCH),
    "observations must hold indices from -1 to 1": lambda: hmm.viterbi(COIN, [0, 2.0]),
    "observations must hold whole numbers": lambda: hmm.viterbi(COIN, [0, 0.5]),
    "observations must hold counts": lambda: hmm.viterbi(COUNTS, [3, -1]),
    "observations has shape (2, 3), but must have shape [T, D] = (T, 1)": lambda: hmm.filter(
        LEVELS, BATCH
    ),
    "model.transition[1] is [0.2 0.7]": lambda: hmm.predict(
        COIN.replace(transition=[[1, 0], [0.2, 0.7]]), [1, 0]
    ),
    "belief must be probabilities": lambda: hmm.predict(COIN, [1, 1]),
    "model.emission.rates has shape (3,)": lambda: hmm.predict(
        COIN.replace(emission=hmm.Poisson([1, 2, 3])), [1, 0]
    ),
    "model.emission.covs[1] is 0": lambda: hmm.predict(
        COIN.replace(emission=hmm.Gaussian([0, 1], [1, 0])), [1, 0]
    ),
    "an entry for each of 2 steps": lambda: hmm.filter(
        COIN.replace(transition=np.full((5, 2, 2), 0.5)), [0, 1]
    ),
    "emission must be one of": lambda: hmm.fit(KEY, [1, 2], 2, emission="normal"),
    "model.control is None: give it a start": lambda: lds.em(WALK, [1, 2], learn="control"),
    "use probjax.nonlinear": lambda: lds.smooth(WALK.replace(emission=np.sin), [1, 2]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        BAD_CALLS[message]()


def test_a_bad_traced_symbol_spoils_only_its_own_path():
    paths = jax.vmap(hmm.viterbi, (None, 0))(COIN, np.array([[1, 1], [1, 2]]))
    assert paths.tolist() == [[0, 0], [-1, -1]]
