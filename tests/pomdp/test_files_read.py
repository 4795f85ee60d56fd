import json
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given, settings

from probjax import mdp, pomdp
from probjax.pomdp._files import table
from tests.pomdp.file_samples import CELLAR, read_text
from tests.reference.pomdp import dense, tables, tree_q_values
from tests.support import SHARED, assert_close, seeds, shared_file


def test_a_file_gives_its_arrays_and_names(tmp_path):
    model = read_text(CELLAR)
    transitions = [[[1, 0], [0.25, 0.75]], [[0, 1], [0.5, 0.5]]]
    emissions = [[[0.9, 0.1], [0.2, 0.8]], [[0.5, 0.5], [0.5, 0.5]]]
    want = pomdp.POMDP([0.25, 0.75], transitions, emissions, [[-1, -2], [-1, 4]], 0.9)
    assert_close(model, want, 0)
    (tmp_path / "a").write_text(CELLAR + "T: entries are not read")
    header = pomdp.read_header(tmp_path / "a")
    assert header[:3] == (("dry", "damp"), ("look", "air"), range(2))
    assert (header.start.tolist(), header.discount, header.values) == ([0.25, 0.75], 0.9, "reward")


@pytest.mark.parametrize(
    "saved",
    [
        CELLAR.replace("\n", "\r\n").encode(),
        CELLAR.replace("\n", "\r").encode(),
        CELLAR.encode("utf-8-sig"),
        CELLAR.partition("\n")[2].encode("utf-8-sig"),
        CELLAR.replace(" ", "\t").encode(),
        CELLAR.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        CELLAR.replace("\n", " # humidité… T: 1\n").encode(),
        CELLAR.replace("\n", " # humidité… é\n").encode("cp1252"),
        CELLAR.replace("\n", " # a\N{LINE SEPARATOR}b\fc\n").encode(),
        CELLAR.partition("\n")[2].replace("\n", " ").strip(),
        CELLAR.partition("\n")[2].replace(" ", "\n\n"),
        CELLAR.replace(" :", ":").replace(": ", ":").replace("* ", "*"),
        CELLAR.replace("0.", ".").replace("reward", "rewards").replace("* -1", "* : -1."),
        CELLAR.replace("0.25", "+25E-2").replace("values: reward", ""),
    ],
    ids=range(14),
)
def test_other_ways_to_save_a_file_read_the_same(saved):
    assert_close(read_text(saved), read_text(CELLAR), 0)


@pytest.mark.parametrize(
    ("line", "weights"),
    [
        ("", [1, 1, 1]),
        ("start: uniform", [1, 1, 1]),
        ("start: 0 1 0", [0, 1, 0]),
        ("start: 0.33333 0.33333 0.33333", [1, 1, 1]),
        ("start: b", [0, 1, 0]),
        ("start: 2", [0, 0, 1]),
        ("start: a start-c", [1, 0, 1]),
        ("start include: a 1 a", [1, 1, 0]),
        ("start exclude: 0", [0, 1, 1]),
    ],
)
def test_start_lines(line, weights):
    model = read_text(
        f"discount: 1 states: a b start-c actions: 1 observations: 1 {line} "
        "T: * : * reset O: * uniform"
    )
    assert_close(model.initial, np.divide(weights, sum(weights)), 1e-7)
    assert_close(model.transitions[1, 0], model.initial, 0)


@pytest.mark.parametrize("start", ["0", "1", "1.0"])
def test_a_single_state_may_start_by_number_or_by_probability(start):
    text = f"states: 1 actions: 1 observations: 1 start: {start} T: * 1 O: * 1"
    assert read_text(text, discount=0).initial.tolist() == [1]


def test_the_discount_can_be_replaced_and_traced():
    assert read_text(CELLAR, discount=0).discount == 0
    assert jax.jit(lambda x: read_text(CELLAR, discount=x).discount)(0.5) == 0.5
    for options in ({"discount": 1.5}, {"discount": [0.5, 0.5]}, {"sparse": "yes"}):
        with pytest.raises(ValueError, match=f"^{next(iter(options))} "):
            read_text(CELLAR, **options)


def test_an_mdp_has_rewards_per_successor_only_if_they_depend_on_it():
    text = "discount: 0.5 values: cost states: 2 actions: 1 T: 0 0.5 0.5 0 1 R: 0 "
    assert isinstance(read_text(text + "3 3 9 0"), mdp.MDP)
    assert str(read_text(text + "3 3 9 0").rewards.tolist()) == "[[-3.0], [0.0]]"
    assert read_text(text + "3 4 9 5").rewards.tolist() == [[[-3, -4]], [[0, -5]]]
    assert read_text(text + "3 4 9 5", sparse=True).rewards.tolist() == [[[-3, -4]], [[-5, 0]]]


def test_an_overridden_reward_leaves_no_trace():
    text = "discount: 1 states: 1 actions: 1 observations: 4 T: 0 1 O: 0 0.7 0.2 0.1 0 "
    rewards = "R: 0:0:0:* 1e30 R: 0:0:0:0 2 R: 0:0:0:1 2 R: 0:0:0:2 2"
    assert read_text(text + rewards).rewards.tolist() == [[2]]


@pytest.mark.parametrize(
    ("states", "widest", "sparse", "is_sparse"),
    [
        (127, 1, None, False),
        (128, 16, None, True),
        (128, 17, None, False),
        (128, 1, False, False),
        (2, 2, True, True),
    ],
)
def test_the_layout_of_transitions(states, widest, sparse, is_sparse):
    row = " ".join([repr(1 / widest)] * widest + ["0"] * (states - widest))
    model = read_text(
        f"discount: 1 states: {states} actions: 1 T: 0 identity T: 0 : 0 {row}", sparse=sparse
    )
    assert isinstance(model.transitions, mdp.Sparse) == is_sparse


def random_file(rng):
    """A file of random entries, and the tables got by applying them one by one to dense arrays."""
    states, actions, observations = rng.integers([1, 1, 0], 5)
    start = rng.multinomial(4, np.ones(states) / states) / 4
    seen = (observations,) if observations else ()
    tables = {"T": np.zeros((actions, states, states))}
    tables["R"] = np.zeros((actions, states, states, *seen))
    lines = [f"discount: 0.5 states: {' '.join(f's{s}' for s in range(states))} actions: {actions}"]
    if observations:
        tables["O"] = np.zeros((actions, states, observations))
        lines.append(f"observations: {observations}")
    lines.append("start: " + " ".join(map(str, start)))

    def enter(kind, positions, values, word=None):
        tables[kind][tuple(slice(None) if x == "*" else x for x in positions)] = values
        words = [
            f"s{x}" if x != "*" and (axis == 1 or (axis == 2 and kind != "O")) and coin() else x
            for axis, x in enumerate(positions)
        ]
        numbers = word or "\n".join(map(str, np.ravel(values)))
        lines.append(f"{kind}: {' : '.join(map(str, words))} {numbers}")

    def coin():
        return rng.random() < 0.5

    for kind in rng.choice(list(tables), rng.integers(30)):
        shape = tables[kind].shape
        depth = rng.integers(len(shape) - 2, len(shape) + 1)
        positions = ["*" if coin() else rng.integers(size) for size in shape[:depth]]
        if kind == "R":
            enter(kind, positions, rng.integers(-2, 3, shape[depth:]))
        elif depth == 3:
            enter(kind, positions, rng.choice([0, 0.125, 0.25]))
        elif kind == "T" and coin():
            enter(kind, positions, *[(np.eye(states), "identity"), (start, "reset")][depth - 1])
        elif coin():
            enter(kind, positions, 1 / shape[-1], "uniform")
        else:
            enter(kind, positions, rng.integers(3, size=shape[depth:]) / 8)
    # Rows are mended cell by cell, so that the earlier entries still show.
    for kind in sorted(set(tables) - {"R"}):
        for row in np.ndindex(tables[kind].shape[:2]):
            for column in rng.permutation(tables[kind].shape[2]):
                if abs(missing := 1 - tables[kind][row].sum()) > 1e-9:
                    enter(kind, [*row, column], np.clip(tables[kind][row][column] + missing, 0, 1))
    return "\n".join(lines), tables


@settings(max_examples=300)
@given(seeds)
def test_entries_mean_what_they_do_to_dense_arrays(seed):
    text, tables = random_file(np.random.default_rng(seed))
    with jax.enable_x64(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "_BLOCK_CELLS", [5, 1000][seed % 3 > 0])
        model = read_text(text, sparse=bool(seed % 2))
    transitions, rewards = dense(model)
    paid = tables["R"]
    if "O" in tables:
        np.testing.assert_allclose(model.emissions, tables["O"], atol=1e-8)
        paid = np.einsum("atz,astz->ast", tables["O"], paid)
        paid = (tables["T"] * paid).sum(-1, keepdims=True)
    np.testing.assert_allclose(transitions, tables["T"].swapaxes(0, 1), atol=1e-8)
    np.testing.assert_allclose(rewards, (tables["T"] * paid).swapaxes(0, 1), atol=1e-8)


def peak_megabytes(read):
    tracemalloc.start()
    try:
        return read(), tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def test_wildcards_cost_only_what_is_left_of_them():
    text = (
        "discount: 1 states: 100000 actions: 2 observations: 2 start: 7\n"
        + "".join(f"T: * : * : {t} 0.5 T: * uniform R: * : * : * : * {t}\n" for t in range(2001))
        + "T: * : * : * 0.0 T: * identity T: 1 : * reset O: * uniform R: 1 : * : 7 : 0 0\n"
    )
    model, peak = peak_megabytes(lambda: read_text(text))
    assert model.transitions.next_states[99_999].tolist() == [[99_999], [7]]
    assert np.unique(model.rewards, axis=0).tolist() == [[2000, 1000]]
    assert peak < 60


def test_rewards_per_observation_are_not_expanded_for_each_state():
    row = " ".join(map(str, range(1, 1002)))
    text = "discount: 1 states: 300 actions: 1 observations: 1001 T: * uniform O: * uniform "
    assert_close(read_text(f"{text} R: * : * : * {row}").rewards, np.full((300, 1), 501), 1e-6)


def test_tag_avoid_is_read_in_little_memory():
    path = shared_file("pomdp/TagAvoid.pomdp")
    model, peak = peak_megabytes(lambda: pomdp.read(path))
    assert isinstance(model.transitions, mdp.Sparse)
    assert peak < 8


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", sorted(path.name for path in SHARED.glob("pomdp/*.pomdp")))
def test_collected_files_have_their_recorded_values(name):
    path = shared_file(f"pomdp/{name}")
    known = json.loads(shared_file("pomdp/bounds.json").read_text())["files"].get(name, {})
    refusals = {"floatreset.pomdp": "line 41: 'OO:'", "ejs4.pomdp": "pass discount="}
    if name in refusals:
        with pytest.raises(ValueError, match=refusals[name]):
            pomdp.read(path)
        return
    model = pomdp.read(path, sparse=True)
    initial, successors, probs, _, rewards, discount = map(np.asarray, jax.tree.leaves(model))
    if "qmdp_value" in known:
        best = fixed = rewards
        for _ in range(int(np.log(1e-8) / np.log(discount))):
            best = rewards + discount * (probs * best.max(1)[successors]).sum(-1)
            kept = fixed[successors, np.arange(fixed.shape[1])[:, None]]
            fixed = rewards + discount * (probs * kept).sum(-1)
        # The recorded values are for rows that were not renormalised.
        assert (initial @ best).max() == pytest.approx(known["qmdp_value"], 5e-5)
        assert (initial @ fixed).max() == pytest.approx(known["best_fixed_action_value"], 5e-5)
    for key, sign in (("exact_value_by_horizon", 1), ("exact_cost_by_horizon", -1)):
        for horizon, value in known.get(key, {}).items():
            q_values = tree_q_values(tables(model), initial[None], int(horizon))
            assert sign * q_values.max() == pytest.approx(value)


def test_collected_files_outside_the_grammar():
    def read(name, **options):
        return pomdp.read(shared_file(f"pomdp/{name}"), **options)

    assert read("ejs4.pomdp", discount=0.5).rewards.tolist() == [[-1, 0], [0, -1], [0, 0]]
    assert isinstance(read("gridworld.mdp"), mdp.MDP)
    assert read("gridworld.mdp").rewards[[0, 3, 7], 0].tolist() == pytest.approx([-0.1, 1, -1])
    assert_close(read("synthetic-cost.pomdp"), read("tiger.95.pomdp"), 0)
