"""Module hooks that are copied with their module, but are left out when it is pickled.

Pickle and `copy` look for `__reduce_ex__` and `__deepcopy__` on the object, so a module's
dictionary of hooks is given its own. Another dictionary in its place would not do, because the
handles of the program's own hooks point to this one.
"""

from __future__ import annotations

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable

Hooks = OrderedDict[int, object]


class _Copier:
    """It holds the dictionary weakly, so that a model is freed without the garbage collector."""

    def __init__(self, hooks: Hooks, local: Callable[..., None]) -> None:
        self._hooks, self.local = weakref.ref(hooks), local

    def hooks(self) -> Hooks:
        hooks = self._hooks()
        assert hooks is not None  # we are reached only through it
        return hooks

    def pickled(self, protocol: int) -> tuple[object, ...]:
        others = [(key, hook) for key, hook in self.hooks().items() if hook is not self.local]
        return OrderedDict, (), None, None, iter(others)

    def copied(self, memo: dict[int, object]) -> Hooks:
        twin: Hooks = OrderedDict()
        memo[id(self.hooks())] = twin
        twin.update((key, copy.deepcopy(hook, memo)) for key, hook in self.hooks().items())
        keep_local(twin, self.local)
        return twin


def keep_local(hooks: Hooks, hook: Callable[..., None]) -> None:
    """Leaves the hook out of every pickle of this dictionary, and of its deep copies."""
    copier = _Copier(hooks, hook)
    vars(hooks).update(__reduce_ex__=copier.pickled, __deepcopy__=copier.copied)


def remove(hooks: Hooks, hook: Callable[..., None]) -> None:
    for key in [key for key, found in hooks.items() if found is hook]:
        del hooks[key]
    for name in ("__reduce_ex__", "__deepcopy__"):
        vars(hooks).pop(name, None)
