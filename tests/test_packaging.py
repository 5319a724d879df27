import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import mixedstate as ms

ROOT = Path(__file__).parents[1]
HOMES = {
    "mixedstate": "mixedstate",
    "inference": "mixedstate/inference",
    "models": "mixedstate/models",
}


def test_the_wheel_holds_every_module_under_one_name(tmp_path):
    for name in (*HOMES, "pyproject.toml", "README.md"):
        (shutil.copytree if name in HOMES else shutil.copy)(
            ROOT / name, tmp_path / name
        )
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run(
        [sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True
    )
    held = zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist()
    sources = {
        f"{home}/{p.relative_to(ROOT / name).as_posix()}"
        for name, home in HOMES.items()
        for p in (ROOT / name).rglob("*")
        if p.suffix in (".py", ".pyi")
    }
    assert {name for name in held if "dist-info" not in name} == {
        *sources,
        "mixedstate/py.typed",
    }


@pytest.mark.parametrize(
    "path",
    [
        "",
        "inference",
        "io",
        "plot",
        "testing",
        "models",
        "models.motion_texture",
        "models.motion_clusters",
    ],
)
def test_every_public_name_imports_and_is_documented(path):
    package = ms
    for name in filter(None, path.split(".")):
        package = getattr(package, name)
    assert sorted(package.__all__) == dir(package)
    assert all(getattr(package, name).__doc__ for name in package.__all__)


def test_the_core_needs_no_video_or_plotting_library():
    code = (
        "import sys, numpy; from mixedstate import inference, models;"
        "inference.fit(models.MotionTexture(), numpy.eye(9)); inference.sample; inference.marginals;"
        "print({'av', 'matplotlib', 'sklearn', 'maxflow', 'PIL', 'hypothesis'} & set(sys.modules))"
    )
    assert (
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True
        ).stdout
        == "set()\n"
    )


def test_rainfall_is_short_and_uses_only_the_public_interface():
    lines = (ROOT / "models" / "rainfall.py").read_text().splitlines()
    assert len(lines) <= 60
    assert [line for line in lines if line.startswith(("import", "from"))] == [
        "import mixedstate as ms"
    ]
