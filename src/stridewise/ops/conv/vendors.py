"""The vendors' convolution libraries. PyTorch has one switch for both."""

import torch

from stridewise.runtime.libraries import Library, Switch

_ENABLED = Switch(
    lambda: torch.backends.cudnn.enabled, lambda on: setattr(torch.backends.cudnn, "enabled", on)
)


def _is_built() -> bool:
    return bool(torch.backends.cudnn.is_available())


LIBRARIES = {
    "miopen": Library("hip", {_ENABLED: True}, _is_built),
    "cudnn": Library("cuda", {_ENABLED: True}, _is_built, "USE_CUDNN"),
}
