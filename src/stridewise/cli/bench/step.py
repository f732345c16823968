"""What a whole-model workload is, and how one step of it runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

import stridewise
from stridewise.core.tensors import CHANNELS_LAST_BY_RANK

# A mean over millions of pixels has gradients that fp16 rounds to zero, which would leave little
# to compare. This scale lifts them, and lets a gradient of up to 255 stay finite.
_FP16_LOSS_SCALE = 256.0
_KEEP_TRAINING = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.RNNBase)


class Outcome(NamedTuple):
    output: Tensor
    loss: Tensor | None = None  # by default, the output's mean square


Forward = Callable[..., Outcome]  # of the model and its inputs
Inputs = Callable[[], Sequence[Tensor]]


def _call(model: nn.Module, *inputs: Tensor) -> Outcome:
    return Outcome(model(*inputs))


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: Inputs
    trains: bool  # under autocast to `dtype`; otherwise it infers, with its weights in `dtype`
    package: str = "torch"  # that building it needs
    dtype: torch.dtype = torch.bfloat16
    forward: Forward = _call
    compared_forward: Forward | None = None  # if `forward` gives too little to compare
    compiled_part: str = ""  # the submodule to compile, if `forward` never calls the model itself
    # Whether it runs as in its users' programs: in its own layout alone, with an optimizer or in
    # inference mode, and under the default options of `torch.compile`.
    as_used: bool = False


class Setup(NamedTuple):
    layout: str
    mode: str  # "eager", "fused" (on our side), or one of `torch.compile`'s

    @property
    def is_compiled(self) -> bool:
        return self.mode not in ("eager", "fused")


PLAIN = Setup("first", "eager")


def random_input(*shape: int) -> Inputs:
    return lambda: [torch.randn(shape)]


def to_channels_last(model: nn.Module, x: Tensor) -> Tensor:
    """By PyTorch's own means, where they serve. Gives the input to use."""
    layout = CHANNELS_LAST_BY_RANK.get(x.dim())
    if layout and {p.dim() for p in model.parameters() if p.dim() > 3} == {x.dim()}:
        model.to(memory_format=layout)  # type: ignore[call-overload]
    else:
        stridewise.channels_last(model)
    return x.to(memory_format=layout) if layout else x


@contextlib.contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Batch norms still use the batch's statistics, and cuDNN's RNNs still have a backward pass."""
    modes = {layer: layer.training for layer in model.modules()}
    for layer in modes:
        layer.training &= isinstance(layer, _KEEP_TRAINING)
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


class Step:
    """A seeded model and its inputs. An `exact` step has the same values, and computes in fp32."""

    def __init__(
        self, workload: Workload, device: str, layout: str = "first", exact: bool = False
    ) -> None:
        self._workload, self._device = workload, device
        self._dtype = torch.float32 if exact else workload.dtype
        torch.manual_seed(0)
        with torch.device(device):
            model, inputs = workload.build(), list(workload.inputs())
        self.model = nn.Module.to(model, device).train(workload.trains)
        if not workload.trains:
            for dtype in (workload.dtype, self._dtype):
                nn.Module.to(model, dtype)  # diffusers overrides this to print a warning
                inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
        if layout == "last":
            inputs[0] = to_channels_last(model, inputs[0])
        self._inputs, self._optimizer = inputs, None
        if workload.trains and workload.as_used:
            # At this rate every step, on either side, has the same weights.
            self._optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def compile(self, backend: Any, mode: str) -> None:
        if self._workload.as_used:
            self.model.get_submodule(self._workload.compiled_part).compile(backend=backend)
        else:  # random numbers are eager's, so that the results can be compared
            options: Any = {"fallback_random": True, "triton.cudagraphs": mode != "default"}
            self.model = cast(
                nn.Module, torch.compile(self.model, backend=backend, options=options)
            )

    def __call__(self) -> None:
        self._run(self._workload.forward)

    def results(self) -> list[Tensor]:
        """The output of one more step, and all its gradients together, flat and in fp32."""
        workload = self._workload
        scale = _FP16_LOSS_SCALE if self._dtype == torch.float16 else 1.0
        torch.manual_seed(1)
        # A seed does not fix dropout's mask, which also depends on the dtype, on attention's
        # backend and on the compiler.
        with _without_dropout(self.model) if workload.as_used else contextlib.nullcontext():
            y = self._run(workload.compared_forward or workload.forward, scale)
        gradients = [p.grad.flatten() for p in self.model.parameters() if p.grad is not None]
        y = y.detach().flatten().to(torch.float32, copy=True)
        return [y, torch.cat(gradients) / scale if gradients else y.new_ones(1)]

    def _run(self, forward: Forward, loss_scale: float = 1.0) -> Tensor:
        if not self._workload.trains:
            with torch.inference_mode() if self._workload.as_used else torch.no_grad():
                return forward(self.model, *self._inputs).output
        (self._optimizer or self.model).zero_grad()
        with torch.autocast(self._device, self._dtype, enabled=self._dtype != torch.float32):
            y, loss = forward(self.model, *self._inputs)
        if loss is None:
            loss = y.float().square().mean()
        (loss if loss_scale == 1 else loss * loss_scale).backward()
        if self._optimizer:
            self._optimizer.step()
        return y
