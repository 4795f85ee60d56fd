import re
import sys

import matplotlib.image

from probjax.__main__ import main


def test_demo_finds_the_truth_and_draws_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["probjax", "--plot", str(tmp_path / "demo.png")])
    main()
    text = capsys.readouterr().out

    def numbers(pattern):
        return [[float(x) for x in match] for match in re.findall(pattern, text, re.MULTILINE)]

    weights = numbers(r"^ +(0\.\d+) +(0\.\d+) +\(")
    assert len(weights) == 3
    assert all(abs(found - true) < 0.03 for found, true in weights)
    [(filtered, raw)] = numbers(r"error: (\d+) m, against (\d+) m")
    assert filtered < raw / 2
    [(error, bound)] = numbers(r"largest error: (\S+), promised at most (\S+)")
    assert error <= bound < 1e-4
    assert matplotlib.image.imread(tmp_path / "demo.png").std() > 0.05
