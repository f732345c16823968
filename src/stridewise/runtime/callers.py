"""What the stack says of the model that is making a call. Only planning asks."""

from __future__ import annotations

import enum
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from stridewise.core import torch_api, torch_modules

_STEADY_SIZES = 3  # such as those of training, of its last batch, and of validation
_MAX_SIZES = 1 << 14  # that are remembered of one model


class Caller(NamedTuple):
    model: nn.Module  # the outermost module that is being called
    layer: nn.Module  # the innermost
    sizes: tuple[object, ...]  # of the model's arguments


class Sizes(enum.Enum):
    """Those of the calling model's inputs."""

    UNKNOWN = enum.auto()  # there is no model, or it is a single layer
    STEADY = enum.auto()  # it has had few, or it has had these before
    VARYING = enum.auto()  # it has had many, and these are new again


@dataclass
class _History:
    seen: set[int] = field(default_factory=set)  # hashes
    latest: int | None = None
    state: Sizes = Sizes.STEADY
    is_foreseen: bool = False

    def note(self, sizes: int) -> None:
        if sizes != self.latest:
            is_new = sizes not in self.seen and len(self.seen) >= _STEADY_SIZES
            self.latest, self.state = sizes, Sizes.VARYING if is_new else Sizes.STEADY
            if len(self.seen) < _MAX_SIZES:
                self.seen.add(sizes)


_histories: dict[int, _History] = {}  # by the model's identity, since it may not be hashable
_latest: _History | None = None


def caller() -> Caller | None:
    if not (calls := torch_modules.module_calls()):
        return None
    inner, outer = calls
    given = [*outer["args"], *outer["kwargs"].values()]
    sizes = tuple([t.shape for t in given if type(t) is Tensor and not t.is_nested])
    return Caller(outer["self"], inner["self"], sizes)


def sizes() -> Sizes:
    """A backward pass has no model on its stack, and follows the last forward pass."""
    global _latest
    if torch_api.is_in_backward():
        return _latest.state if _latest else Sizes.UNKNOWN
    if (found := caller()) is None or next(found.model.children(), None) is None:
        return Sizes.UNKNOWN
    if (key := id(found.model)) not in _histories:
        weakref.finalize(found.model, _histories.pop, key, None)
    _latest = _histories.setdefault(key, _History())
    _latest.note(hash(found.sizes))
    return _latest.state


def starts_to_vary() -> bool:
    """True once for each model, when its sizes are first seen to vary."""
    if sizes() is not Sizes.VARYING or _latest is None or _latest.is_foreseen:
        return False
    _latest.is_foreseen = True
    return True
