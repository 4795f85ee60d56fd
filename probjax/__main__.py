"""Fit a mixture, track a missile and plan a robot's route, each beside the truth."""

import argparse
import importlib.util
from pathlib import Path

from probjax._demo import jobs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m probjax", description=__doc__)
    parser.add_argument(
        "--plot",
        metavar="FILE",
        type=Path,
        nargs="?",
        const=Path("demo.png"),
        help="also draw the results, in demo.png unless a file is named (needs matplotlib)",
    )
    path = parser.parse_args().plot
    if path and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: install it, or the 'plot' extra")

    results = jobs.fit_mixture(), jobs.track_missile(), jobs.plan_route()
    if path:
        from probjax._demo.drawing import draw

        try:
            draw(*results).savefig(path, dpi=110)
        except (OSError, ValueError) as error:
            parser.error(f"cannot write {path}: {error}")
        print(f"Drew {path}")


if __name__ == "__main__":
    main()
