"""A wheel, or a git URL, installs all that it needs, away from the checkout."""

import shutil
import subprocess

import pytest
from helpers import ON_GPU, ROOT, python


def wheel_of(source):
    built = python("-m", "build", "--wheel", "--no-isolation", source, PYTHONPATH=None)
    assert built.returncode == 0, built.stderr
    return next(source.glob("dist/*.whl"))


def git_url_of(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        subprocess.run([*git, *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel_of, git_url_of])
def test_an_install_has_the_tuning_data_and_runs_the_demo(package, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    pip = ("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation")
    installed = python(*pip, "--no-cache-dir", "--target", site, package(source), PYTHONPATH=None)
    assert installed.returncode == 0, installed.stderr

    def files(folder):
        found = [*folder.rglob("*.py"), *folder.rglob("*.json")]
        return {path.relative_to(folder) for path in found}

    assert files(site / "stridewise") == files(ROOT / "src" / "stridewise")
    where = python("-c", "import stridewise as s; print(s.__file__)", PYTHONPATH=str(site))
    assert where.stdout.startswith(str(site))
    demo = ("-m", "stridewise", "demo")
    done = python(*demo, cwd=tmp_path, PYTHONPATH=str(site), TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr
    assert "The results agree." in done.stdout
    assert (" ms: " in done.stdout) == ON_GPU
