"""Time probjax beside its peers, check that the answers agree, and print one table."""

import argparse
import importlib
import os
import re
import sys

MODULES = "gmm", "hmm", "lds", "nonlinear", "particle", "mdp", "decision", "lqg", "rl", "bayes"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="run only the workloads whose name matches all these patterns"
    )
    parser.add_argument("--rounds", type=int, default=5, help="interleaved rounds (default 5)")
    options = parser.parse_args()

    # These pin OpenBLAS to older kernels and would slow the peers. NumPy reads them on import.
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    import jax

    from benchmarks import gpu, harness

    modules = [importlib.import_module(f"benchmarks.{name}") for name in MODULES]
    if jax.default_backend() != "cpu":
        # The peers would otherwise multiply in TF32, and give other answers.
        jax.config.update("jax_default_matmul_precision", "highest")
    if jax.default_backend() != "cpu" or "GPU" in options.words:
        modules.insert(0, gpu)
    workloads = {
        name: build
        for module in modules
        for name, build in module.WORKLOADS.items()
        if all(re.search(word, name) for word in options.words)
    }
    if not workloads:
        parser.error("no workload has such a name")
    return 0 if harness.report(workloads, max(options.rounds, 1)) else 1


if __name__ == "__main__":
    sys.exit(main())
