"""The manual names only what exists, and leaves out nothing that is public."""

import functools
import re
from pathlib import Path

import pytest

import probjax as pj

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_OF = {
    "bayes": ["bayes", "bayes_agents"],
    "decision": ["decision"],
    "envs": ["envs"],
    "gmm": ["gmm"],
    "hmm": ["hmm"],
    "lds": ["lds"],
    "lqg": ["lqg"],
    "mdp": ["mdp", "mdp_horizons", "mdp_models"],
    "nonlinear": ["nonlinear"],
    "particle": ["particle"],
    "plot": ["plot"],
    "pomdp": ["pomdp"],
    "problems": ["problems"],
    "rl": ["rl", "rl_networks"],
}


def resolves(name):
    try:
        functools.reduce(getattr, name.split("."), pj)
    except AttributeError:
        return False
    return True


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_name_on_a_page_exists(page):
    names = set(re.findall(r"\bpj\.(\w+(?:\.\w+)*)", page.read_text(encoding="utf-8")))
    assert {n for n in names if not resolves(n)} == set()


@pytest.mark.parametrize(("module", "pages"), PAGES_OF.items(), ids=list(PAGES_OF))
def test_a_module_has_an_example_and_all_its_names_on_its_pages(module, pages):
    texts = [(ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8") for page in pages]
    assert all(">>> " in text for text in texts)
    named = set(re.findall(r"[`.](\w+)", "".join(texts)))
    assert set(getattr(pj, module).__all__) - named == set()
