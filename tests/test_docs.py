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
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if BLOCK.search(page.read_text(encoding="utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_on_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.runtime, "set_up", lambda: None)
    names = {"__name__": __name__}
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        for line in code.splitlines() if language == "bash" else ():
            monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
            with pytest.raises(SystemExit, match=r"^0$"):
                cli.main()
    pyplot.close("all")


def test_the_examples_in_docstrings():
    roots = (mixedstate, mixedstate.inference, mixedstate.models)
    names = {
        module.name
        for root in roots
        for module in pkgutil.walk_packages(root.__path__, f"{root.__name__}.")
    }
    results = [
        doctest.testmod(importlib.import_module(name))
        for name in sorted(names - {"mixedstate.__main__"})
    ]
    assert sum(result.attempted for result in results) > 30
    assert not any(result.failed for result in results)
