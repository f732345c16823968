"""A wheel has all that it needs, away from the checkout."""

import shutil
import zipfile

from helpers import ON_GPU, ROOT, python


def test_the_wheel_has_the_tuning_data_and_runs_the_demo(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    built = python("-m", "build", "--wheel", "--no-isolation", source, PYTHONPATH=None)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    shutil.rmtree(source)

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
