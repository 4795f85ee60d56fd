import jax
import numpy as np
import pytest

from probjax._numerics.alias import AliasTable

pytestmark = pytest.mark.old_jax


def patchy_rows(width):
    rng = np.random.default_rng(width)
    probs = rng.random((40, width)) ** 8 * (rng.random((40, width)) < 0.6)
    probs[np.arange(40), rng.integers(width, size=40)] += 0.01
    probs[0], probs[1] = 1, np.arange(width) == width // 2
    return (probs / probs.sum(1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("width", [1, 2, 3, 16, 301, 5000])
def test_the_slots_add_up_to_the_probabilities_and_to_no_zero(width):
    probs = patchy_rows(width)
    kept, labels, aliases = np.moveaxis(np.asarray(jax.jit(AliasTable.of)(probs).slots), -1, 0)
    full, totals = kept.max(), np.zeros(probs.shape)
    np.add.at(totals, (np.arange(40)[:, None], labels), kept)
    np.add.at(totals, (np.arange(40)[:, None], aliases), full - kept)
    assert kept.min() >= 0
    assert not totals[probs == 0].any()
    np.testing.assert_allclose(totals / full / width, probs, rtol=0, atol=3e-7)


def test_a_rare_outcome_keeps_its_probability_wherever_it_stands():
    kept = AliasTable.of(np.array([[0.5, 1e-7, 0.5, 0], [0, 0, 1, 1e-7]], np.float32)).slots[..., 0]
    np.testing.assert_allclose([kept[0, 1], kept[1, 3]], 1e-7 * 2**30, rtol=0.01)


def test_evenly_spaced_words_draw_each_label_in_its_share():
    probs, labels = patchy_rows(5), np.array([7, 3, 9, 1, 4], np.int32)
    words = np.linspace(0, 2**32 - 1, 100_000).astype(np.uint32)

    @jax.jit
    def draws(probs):
        table = AliasTable.of(probs).relabelled(labels)
        return jax.vmap(jax.vmap(table.draw, (None, 0)), (0, None))(np.arange(40), words)

    shares = (np.asarray(draws(probs))[..., None] == labels).mean(1)
    np.testing.assert_allclose(shares, probs, rtol=0, atol=1e-4)
    assert not shares[probs == 0].any()
