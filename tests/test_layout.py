import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import probjax

ROOT = Path(probjax.__file__).parent
LAYERS = [
    "_core",
    "_numerics",
    "gmm",
    "hmm",
    "lds",
    "nonlinear",
    "mdp",
    "decision",
    "pomdp",
    "lqg",
    "particle",
    "envs",
    "rl",
    "bayes",
    "problems",
    "_saving",
    "plot",
    "_demo",
    "__init__",
    "__main__",
]


def imports():
    """Each module's file -> the files of the probjax modules that it imports."""

    def file_of(name):
        path = ROOT.parent.joinpath(*name.split("."))
        return next(
            (p for p in (path.with_suffix(".py"), path / "__init__.py") if p.exists()), None
        )

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("probjax"):
                for alias in node.names:
                    yield file_of(f"{node.module}.{alias.name}") or file_of(node.module)

    return {path: set(imported(path)) for path in ROOT.rglob("*.py")}


def test_imports_point_to_earlier_layers_and_form_no_cycle():
    def layer(path):
        return LAYERS.index(path.relative_to(ROOT).parts[0].removesuffix(".py"))

    graph = imports()
    assert [(a, b) for a in graph for b in graph[a] if layer(b) > layer(a)] == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_importing_changes_no_setting_and_loads_nothing_optional():
    program = """
import sys, jax
before = dict(jax.config.values)
import probjax
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"matplotlib", "tqdm", "pandas", "gymnasium", "optax"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
