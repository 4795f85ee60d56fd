import re
import runpy
from pathlib import Path

import pytest

import probjax as pj

EXAMPLES = Path(__file__).parents[1] / "examples"


def numbers(name, pattern, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [[float(x) for x in match] for match in re.findall(pattern, capsys.readouterr().out)]


def test_the_missile_is_found_within_its_stated_margins(capsys):
    rows = numbers("missile.py", r"(-?\d+) \+/- +(\d+) m, truly +(-?\d+)", capsys)
    assert len(rows) == 4
    assert all(abs(estimate - truth) < 1.5 * margin for estimate, margin, truth in rows)


def test_the_regimes_are_learned_with_a_users_own_emission(capsys):
    calm, stormy = numbers("regimes.py", r"slope (\S+), variance (\S+)", capsys)
    assert calm + stormy == pytest.approx([0.9, 0.1, -0.3, 2], rel=0.15)


def test_policy_gradients_reach_the_elevators_optimum(capsys):
    pattern = r"(?s)" + r"cost (\S+).*" * 4
    [(random, nearest, learned, best)] = numbers("policy_gradient.py", pattern, capsys)
    assert learned == pytest.approx(best, rel=1e-4)
    assert random > nearest > 1.05 * learned


def test_costs_are_recovered_from_behaviour_within_their_standard_errors(capsys):
    rows = numbers("inverse_rewards.py", r"costs (\S+) \+/- (\S+), truly (\S+)", capsys)
    assert len(rows) == 3
    assert all(abs(estimate - truth) < 3 * error < 1 for estimate, error, truth in rows)


def test_the_interceptor_misses_by_little_more_than_the_radar_can_resolve(capsys):
    (guided, _), (blind, _) = numbers("intercept.py", r"by +(\d+) m.* (\S+) g", capsys)
    steady = pj.lds.steady_state(pj.problems.radar(radar_std=50))
    limit = steady.predicted_cov[:2, :2].trace() ** 0.5
    assert limit < guided < 1.5 * limit < blind / 50


def test_a_policy_planned_in_a_learned_world_earns_the_optimum(capsys):
    pattern = r"(?s)right (\S+) of.*earned (\S+) \+/- (\S+); knowing the world, (\S+)"
    [(accuracy, earned, error, best)] = numbers("tiger.py", pattern, capsys)
    assert (accuracy, best) == pytest.approx((0.85, 19.37), abs=0.015)
    assert abs(earned - best) < 3 * error < 1.5


def test_the_sweep_finds_a_good_step_size_and_draws_it(capsys, tmp_path):
    runpy.run_path(str(EXAMPLES / "sweep.py"))["main"](str(tmp_path / "sweep.png"))
    rows = re.findall(r"policy (\S+), best (\S+)", capsys.readouterr().out)
    shortfalls = [float(best) - float(found) for found, best in rows]
    assert 0 <= min(shortfalls) < 0.02 < shortfalls[-1]
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_a_log_gives_a_better_policy_and_an_interval_that_holds_its_value(capsys):
    pattern = r"(?s)(\d+) of 12.*worth (\S+) to (\S+) at.*truly (\S+).*habit (\S+), the best (\S+)"
    [(untried, low, high, truth, habit, best)] = numbers("logged_data.py", pattern, capsys)
    assert untried == 6
    assert habit < low < truth == best < high < 1.2 * low


def test_the_readmes_picture_is_drawn(tmp_path):
    runpy.run_path(str(EXAMPLES / "picture.py"))["main"](str(tmp_path / "overview.png"))
    assert (tmp_path / "overview.png").read_bytes().startswith(b"\x89PNG")
