"""The manual's examples run, its commands parse, and its links lead somewhere."""

import importlib.metadata
import inspect
import re
import shlex

import pytest
import torch
import typer
from helpers import DEVICE, ROOT

import stridewise
from stridewise.cli.main import app

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
INSTALLED = importlib.metadata.entry_points(group="console_scripts", name="stridewise")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def has_its_libraries(code):
    """MONAI uses a name that the newest PyTorch has removed, so it cannot be imported there."""
    return "monai" not in code or hasattr(torch.jit, "interface")


@pytest.mark.usefixtures("unchecked_when_interpreted")
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_a_pages_examples_run(page):
    if page.name == "compile.md" and not INSTALLED:
        pytest.skip("the backend's name needs the package installed")
    names = {}
    with stridewise.trace() as trace:
        for code in filter(has_its_libraries, blocks(page, "python")):
            exec(compile(code.replace('"cuda"', repr(DEVICE)), page, "exec"), names)
    assert trace.calls or page.name in ("backends.md", "compile.md")


def test_every_command_parses():
    lines = [line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines()]
    commands = [re.search(r"(?:^|-m )stridewise (.*)", line) for line in lines]
    assert sum(map(bool, commands)) > 5
    for name, *arguments in [shlex.split(found[1], comments=True) for found in commands if found]:
        typer.main.get_command(app).commands[name].make_context(name, arguments)


def test_every_link_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in slugs, (page.name, file, anchor)


def test_the_public_names_are_those_in_the_manual():
    def is_named(name):
        """As code, and as a whole word. The transposed convolutions are named together."""
        name = re.sub(r"(?<=transpose)\dd$", "", name)
        return re.search(rf"(`|(stridewise|functional|backends)\.|import ){name}\b", text)

    text = "".join(page.read_text("utf-8") for page in PAGES)
    for module in (stridewise, stridewise.backends, stridewise.functional):
        assert [name for name in module.__all__ if not is_named(name)] == []
    shown = [name for name in vars(stridewise.functional) if not name.startswith("_")]
    assert sorted(shown) == stridewise.functional.__all__
    assert list(inspect.signature(stridewise.enable).parameters) == [
        "backend",
        "keep_channels_last",
        "tune",
        "wait",
    ]
