"""A process for one side of a comparison, so that stock never meets our hooks."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Generic, TypeVar

import torch

_Held = TypeVar("_Held")
_Result = TypeVar("_Result")

_held: object = None  # in the worker's process


def _hold(make: Callable[..., object], *arguments: object) -> None:
    global _held
    _held = make(*arguments)


def _apply(method: Callable[..., _Result], *arguments: object) -> _Result:
    try:
        return method(_held, *arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Inductor's cannot be pickled
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


class Worker(Generic[_Held]):
    """Holds `make(*arguments)` in a new Python, which sleeps between calls of its methods."""

    def __init__(self, make: Callable[..., _Held], *arguments: object) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._made = self._pool.submit(_hold, make, *arguments)

    def __enter__(self) -> Worker[_Held]:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, method: Callable[..., _Result], *arguments: object) -> Future[_Result]:
        self._made.result()
        return self._pool.submit(_apply, method, *arguments)

    def call(self, method: Callable[..., _Result], *arguments: object) -> _Result:
        return self.start(method, *arguments).result()
