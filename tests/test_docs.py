"""Runs the README, the pages of the manual and the examples in docstrings."""

import doctest
import importlib
import pkgutil
import re
import shlex
import sys
from pathlib import Path

import pytest
from matplotlib import pyplot

import mixedstate
from mixedstate import cli

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def code_blocks(page):
    """The language and the code of each example on a page."""
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def run_command(line, monkeypatch):
    monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main()


def all_modules():
    """Every module of the library, except the one that runs the command line."""
    names = {"mixedstate"}
    # In a checkout the last two lie outside the first, whose walk then misses them.
    for root in (mixedstate, mixedstate.inference, mixedstate.models):
        names.add(root.__name__)
        for module in pkgutil.walk_packages(root.__path__, f"{root.__name__}."):
            names.add(module.name)
    names.remove("mixedstate.__main__")
    return [importlib.import_module(name) for name in sorted(names)]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_blocks(page)], ids=lambda page: page.name
)
def test_the_examples_on_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.runtime, "set_up", lambda: None)
    namespace = {"__name__": __name__}
    for language, code in code_blocks(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        else:
            for line in code.splitlines():
                run_command(line, monkeypatch)
    pyplot.close("all")


def test_every_example_in_the_source_is_found():
    """A decorator can hide a docstring from doctest, which would skip it silently."""
    written = 0
    for folder in ("mixedstate", "inference", "models"):
        for path in (ROOT / folder).rglob("*.py"):
            source = path.read_text(encoding="utf-8")
            written += len(re.findall(r"^ *>>> ", source, re.MULTILINE))

    found = 0
    for module in all_modules():
        for test in doctest.DocTestFinder().find(module):
            found += len(test.examples)
    assert found == written


def test_the_examples_in_docstrings():
    results = [doctest.testmod(module) for module in all_modules()]
    assert sum(result.attempted for result in results) > 30
    assert not any(result.failed for result in results)
