"""The layout family, as the runtime sees it."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.ops.layout.repack import add_repack
from stridewise.runtime.arch import Arch
from stridewise.runtime.family import Candidate
from stridewise.runtime.recipe import Recipe
from stridewise.runtime.view import View

NAME = "layout"


class RepackProblem(NamedTuple):
    src: View
    dst: View


def candidates(problem: RepackProblem, arch: Arch) -> list[Candidate]:
    return [Candidate(0.0, "repack", ())]


def build(problem: RepackProblem, arch: Arch, candidate: Candidate) -> Recipe:
    recipe = Recipe(copies=1)
    add_repack(recipe, arch, problem.src, problem.dst)
    return recipe
