"""The collected problems, against the bounds that SARSOP found for them."""

import json

import jax
import pytest

from probjax import pomdp
from tests.support import SHARED, shared_file

KEY = jax.random.key(0)
RECORD = SHARED / "pomdp" / "bounds.json"
KNOWN = json.loads(RECORD.read_text())["files"] if RECORD.exists() else {}


def each_file(field):
    return pytest.mark.parametrize("name", [name for name in KNOWN if KNOWN[name].get(field)])


def read(name, **options):
    return pomdp.read(shared_file(f"pomdp/{name}"), **options)


@each_file("converged")
def test_the_default_solve_matches_sarsop(name):
    plan, known = pomdp.solve(KEY, read(name)), KNOWN[name]
    printing = 5e-6 * known["lower"]  # Six digits were printed.
    assert 0.999 * known["lower"] <= plan.lower_bound <= known["upper"] + printing
    assert known["lower"] - printing <= plan.upper_bound <= known["qmdp_value"] * (1 + 2e-5)


@each_file("after_cpu_seconds")
def test_hard_problems_pass_sarsops_bound_and_simulation_confirms_it(name):
    model, known = read(name), KNOWN[name]
    plan = pomdp.solve(KEY, model)
    assert known["lower"] < plan.lower_bound < known["upper"]
    returns = pomdp.simulate(KEY, model, plan, 150, 2000)
    assert returns.mean() > plan.lower_bound - 3 * returns.std() / 2000**0.5


@pytest.mark.parametrize("name", ["bulkhead.A.pomdp", "ejs3.pomdp", "ejs4.pomdp"])
def test_exact_values_by_horizon(name):
    model = read(name, discount=1)
    plan, known = pomdp.solve_finite(model, 4), KNOWN[name]
    sign, kind = (-1, "cost") if "exact_cost_by_horizon" in known else (1, "value")
    for horizon, want in known[f"exact_{kind}_by_horizon"].items():
        got = pomdp.value(plan, model.initial, step=4 - int(horizon))
        assert sign * got == pytest.approx(want, rel=1e-5)


def test_costs_are_minimised():
    plan = pomdp.solve(KEY, read("synthetic-cost.pomdp"))
    assert plan.lower_bound == pytest.approx(19.3714, rel=1e-4)
