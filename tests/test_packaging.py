"""What the wheel holds, and what importing the package brings in."""

import importlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each folder of the source, and where it is installed.
INSTALLED_AS = {
    "mixedstate": "mixedstate",
    "inference": "mixedstate/inference",
    "models": "mixedstate/models",
}
# Each of these reads its public names from its __init__.pyi when it is imported.
LAZY_PACKAGES = [
    "mixedstate",
    "mixedstate.inference",
    "mixedstate.io",
    "mixedstate.plot",
    "mixedstate.testing",
    "mixedstate.models",
    "mixedstate.models.motion_texture",
    "mixedstate.models.motion_clusters",
]

PLAIN_FIT = """
import sys
import numpy as np
from mixedstate import inference, models

x = np.random.default_rng(0).normal(size=(30, 30)).round()
inference.fit(models.MotionTexture(), x)
inference.sample
inference.marginals
print(*sys.modules)
"""


def run_python(code, folder=None):
    """What the code prints in a fresh process, which imports from `folder` first."""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The wheel, built from a copy so that no earlier build can add files to it."""
    project = tmp_path_factory.mktemp("project")
    for folder in INSTALLED_AS:
        shutil.copytree(ROOT / folder, project / folder)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, project)

    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    run_python(build, project)
    (path,) = project.glob("dist/*.whl")
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_the_wheel_holds_every_module_and_stub_under_one_name(wheel):
    expected = {"mixedstate/py.typed"}
    for folder, installed in INSTALLED_AS.items():
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".pyi"):
                relative = path.relative_to(ROOT / folder).as_posix()
                expected.add(f"{installed}/{relative}")
    held = {name for name in wheel.namelist() if "dist-info" not in name}
    assert held == expected


def test_the_lazy_packages_import_from_the_wheel(wheel, tmp_path):
    wheel.extractall(tmp_path)
    lines = [f"import {name}; print({name}.__file__)" for name in LAZY_PACKAGES]
    files = run_python("\n".join(lines), tmp_path).splitlines()
    assert len(files) == len(LAZY_PACKAGES)
    for file in files:
        assert Path(file).is_relative_to(tmp_path)


@pytest.mark.parametrize("package_name", LAZY_PACKAGES)
def test_every_public_name_imports_and_is_documented(package_name):
    package = importlib.import_module(package_name)
    assert sorted(package.__all__) == dir(package)
    for name in package.__all__:
        assert getattr(package, name).__doc__, name


@pytest.mark.usefixtures("unoptimised_children")
def test_the_core_needs_no_video_or_plotting_library():
    imported = set(run_python(PLAIN_FIT).split())
    heavy = {"av", "matplotlib", "sklearn", "maxflow", "PIL", "hypothesis"}
    assert "mixedstate.inference.fitting" in imported
    assert not imported & heavy


def test_rainfall_is_short_and_uses_only_the_public_interface():
    lines = (ROOT / "models" / "rainfall.py").read_text().splitlines()
    imports = [line for line in lines if line.startswith(("import", "from"))]
    assert len(lines) <= 60
    assert imports == ["import mixedstate as ms"]
