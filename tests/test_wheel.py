"""setuptools drops a folder that pyproject.toml does not list, and ships every Python file at the root."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOT_SHIPPED = ("tests", "benchmarks", "docs", "build", "dist", "demo", "shared")


def test_the_wheel_holds_every_file_and_runs_away_from_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "*.mk", *NOT_SHIPPED)
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored, symlinks=True)
    # A conversion made in the checkout holds Python files too, but no __init__.py.
    packages = [path.parent for path in source.glob("*/__init__.py")]
    files = [
        *source.glob("*.py"),
        source / "LICENSE",
        *(path for package in packages for path in package.rglob("*") if path.is_file()),
    ]
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}

    assert shipped == {f"linconvert/{path.relative_to(source).as_posix()}" for path in files}
    assert "linconvert = linconvert.cli:app" in next(tmp_path.glob("site/*/entry_points.txt")).read_text()
    script = "import linconvert.cli as cli; print(cli.__file__); cli.app(['--help'])"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    shown = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert shown.startswith(str(tmp_path / "site"))
    assert "distill" in shown
