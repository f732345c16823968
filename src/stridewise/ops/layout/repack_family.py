"""Repacking as a family of its own, for a copy that several plans share."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import torch

from stridewise.core.family import Answer, Candidate, Family, Trial
from stridewise.core.recipe import Recipe
from stridewise.core.solver import Search
from stridewise.core.tensors import random_tensor
from stridewise.core.view import View, alike, cdiv, resized
from stridewise.device.arch import Arch
from stridewise.ops.layout.repack import add_repack, packed


class RepackProblem(NamedTuple):
    src: View

    @property
    def dst(self) -> View:
        return packed(self.src, 1)


class Repack:
    def configs(self, problem: RepackProblem, arch: Arch, _: Search) -> list[tuple[float, object]]:
        return [(0.0, ())]

    def build(self, recipe: Recipe, problem: RepackProblem, arch: Arch, config: object) -> None:
        recipe.copies += 1
        add_repack(recipe, arch, problem.src, problem.dst)


def describe(problem: RepackProblem) -> str:
    return f"repack {problem.src.dtype} {'x'.join(map(str, problem.src.shape))}"


def proxies(
    problem: RepackProblem, arch: Arch, candidate: Candidate
) -> Iterator[tuple[RepackProblem, Candidate]]:
    batch, channels, *sizes = problem.src.shape
    wanted = [2] * (len(sizes) - 1) + [270]
    pairs = zip(sizes, wanted, strict=True)
    sizes = [n if n == 1 else least + (n - least) % 8 for n, least in pairs]
    channels = channels if channels <= 8 else 128 + channels % 64
    yield RepackProblem(resized(problem.src, (min(batch, 2), channels, *sizes))), candidate
    # Any of the pixels' dimensions may be the closest in memory, or the only long one.
    pixels = [alike(n, 2) for n in (batch, *sizes)]
    longest = max(range(len(pixels)), key=(batch, *problem.src.shape[2:]).__getitem__)
    pixels[longest] = alike(pixels[longest], cdiv(540 * pixels[longest], prod(pixels)))
    yield RepackProblem(resized(problem.src, (pixels[0], channels, *pixels[1:]))), candidate


def make_trial(problem: RepackProblem, device: torch.device, on_host: bool = False) -> Trial:
    generator = torch.Generator(device).manual_seed(0)
    src, dst = random_tensor(problem.src, generator), random_tensor(problem.dst, generator)
    return Trial([src, dst], [Answer(1, src.cpu().double() if on_host else src.float())])


family = Family(
    name="layout",
    packages=("layout", "common"),
    solvers={"repack": Repack()},
    describe=describe,
    proxies=proxies,
    make_trial=make_trial,
)
