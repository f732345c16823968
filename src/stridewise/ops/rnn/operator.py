"""One layer, in one direction or both, and its backward pass: GEMMs around a recurrence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from stridewise.core import torch_switches
from stridewise.core.errors import require
from stridewise.core.tensors import DTYPE_NAMES, DTYPES, Output, view_of
from stridewise.core.view import VECTOR_BYTES, View, make_view
from stridewise.device.arch import Arch
from stridewise.ops.common.epilogue import Epilogue
from stridewise.ops.gemm import problem as gemm_slots
from stridewise.ops.gemm.family import family as gemm
from stridewise.ops.gemm.launches import transposed
from stridewise.ops.gemm.problem import GemmProblem
from stridewise.ops.rnn import policy
from stridewise.ops.rnn import problem as slots
from stridewise.ops.rnn.family import family
from stridewise.ops.rnn.problem import RnnProblem
from stridewise.runtime.dispatch.operator import Call, Operator, Planner, Task
from stridewise.runtime.libraries import tf32_is_on
from stridewise.runtime.settings import Choice

Optional = Tensor | None


class LayerArgs(NamedTuple):
    """Valid arguments of one dtype. All but x and the input's weights are contiguous."""

    x: Tensor  # [rows, inputs]
    h: Tensor  # [directions, batch, hidden]
    c: Optional
    w_ih: Tensor
    w_hh: Tensor
    b_ih: Optional
    b_hh: Optional
    w_ih_reverse: Optional
    w_hh_reverse: Optional
    b_ih_reverse: Optional
    b_hh_reverse: Optional
    offsets: Optional  # of a packed sequence: each step's first row, and then the count of rows
    cell: str
    steps: int
    saves: bool = False
    # The backward pass has these too. Its `h` and `c` are the gradients of the last state.
    grad: Optional = None
    gates: Optional = None
    previous: Optional = None
    cells: Optional = None
    wanted: Sequence[bool] = ()  # the gradients of x, of the input's weights, and of the state's

    @property
    def directions(self) -> list[tuple[Tensor, Tensor, Optional, Optional]]:
        """Each one's weights and biases, in PyTorch's order."""
        return [self[start : start + 4] for start in (3, 7)[: len(self.h)]]  # type: ignore[misc]


class _Matrix(NamedTuple):
    """A GEMM's operand, which may be one direction's part of a tensor."""

    owner: Tensor | Output
    view: View  # a batch of one
    shift: int = 0

    @property
    def t(self) -> _Matrix:
        return self._replace(view=transposed(self.view))


def _matrix(owner: Tensor | Output, direction: int = 0) -> _Matrix:
    view = view_of(owner, 0) if isinstance(owner, Tensor) else owner.view(0)
    shift = direction * view.strides[0] * view.item_bytes
    return _Matrix(
        owner, view._replace(shape=(1, *view.shape[-2:]), strides=(0, *view.strides[-2:])), shift
    )


def _product(a: _Matrix, b: _Matrix, result: _Matrix, tf32: bool, adds: bool = False) -> Task:
    """If it `adds`, the result is its own residual."""
    matrices = {gemm_slots.A: a, gemm_slots.B: b, gemm_slots.RESULT: result}
    matrices |= {gemm_slots.RESIDUAL: result} if adds else {}
    views = {slot: each.view._replace(slot=slot) for slot, each in matrices.items()}
    epilogue = Epilogue(None, views.get(gemm_slots.RESIDUAL))
    problem = GemmProblem(
        views[gemm_slots.A], views[gemm_slots.B], views[gemm_slots.RESULT], epilogue, tf32=tf32
    )
    owners = {slot: each.owner for slot, each in matrices.items()}
    return Task(gemm, problem, owners, {slot: m.shift for slot, m in matrices.items() if m.shift})


def _may_use_tf32() -> bool:
    return torch_switches.rnn_may_use_tf32(bool(torch.version.hip))


def _uses_tf32(args: LayerArgs, arch: Arch) -> bool:
    """Whether the GEMMs do."""
    is_allowed = args.x.dtype == torch.float32 and tf32_is_on(arch) and _may_use_tf32()
    (rows, inputs), gates = args.x.shape, slots.GATE_COUNTS[args.cell]
    return is_allowed and policy.input_suits_tf32(rows, inputs, args.h.shape[2], gates)


def _recurrence(
    args: LayerArgs, arch: Arch
) -> tuple[RnnProblem, dict[int, Tensor | Output | None]]:
    """The problem, with an output in each slot that the arguments do not fill."""
    rows, (directions, batch, hidden) = len(args.x), args.h.shape
    require(max(8 * directions * batch, 4 * hidden) * hidden < 1 << 31, "the state is too large")
    backward, width = args.grad is not None, directions * hidden
    problem = RnnProblem(
        args.cell,
        make_view(slots.Y, DTYPE_NAMES[args.x.dtype], (rows, width), (width, 1)),
        args.steps,
        batch,
        directions,
        packed=args.offsets is not None,
        bias=args.b_ih is not None and not backward,
        aligned=all(w.data_ptr() % VECTOR_BYTES == 0 for _, w, *_ in args.directions),
        tf32=_uses_tf32(args, arch) and policy.state_suits_tf32(batch, hidden),
        saves=args.saves and not backward,
        backward=backward,
    )
    given = {
        slots.H_IN: args.h,
        slots.C_IN: args.c,
        slots.OFFSETS: args.offsets,
        slots.Y: args.grad,
    }
    given |= {slots.GATES: args.gates, slots.PREVIOUS: args.previous, slots.CELLS: args.cells}
    for i, (_, *parameters) in enumerate(args.directions):
        given |= dict(
            zip((slots.W_HH + i, slots.B_IH + i, slots.B_HH + i), parameters, strict=True)
        )
    operands: dict[int, Tensor | Output | None] = {}
    for slot, view in problem.views().items():
        tensor = given.get(slot)
        is_plain = tensor is None or not view.aligned or view_of(tensor, slot) == view
        require(is_plain, "a saved tensor or a gradient has moved")
        strides = None if slot in (slots.Y, slots.H_OUT, slots.C_OUT) else view.strides
        operands[slot] = (
            Output(view.shape, DTYPES[view.dtype], strides) if tensor is None else tensor
        )
    return problem, operands


class _Pass(Operator[LayerArgs]):
    family = family
    switches = staticmethod(lambda: (torch_switches.cudnn_enabled(), _may_use_tf32()))

    def plan(self, args: LayerArgs, planner: Planner) -> Call:
        """The GEMMs are ours whenever the recurrence is."""
        call, ours = self.describe(args, planner.arch), Choice("triton", planner.choice.tune)
        for task in sorted(call.tasks, key=lambda task: task.family is gemm):
            planner.solve(task, ours if task.family is gemm else None)
        return call


class Layer(_Pass):
    """Gives y and the last h and c. If it `saves`, the gates, previous states and cells follow."""

    def describe(self, args: LayerArgs, arch: Arch) -> Call:
        problem, operands = _recurrence(args, arch)
        gates = _output(operands[slots.GATES])
        if args.saves:  # the activated gates take the place of the input's products
            operands[slots.NEW_GATES] = gates
        tasks = [
            _product(_matrix(args.x), _matrix(w).t, _matrix(gates, i), _uses_tf32(args, arch))
            for i, (w, *_) in enumerate(args.directions)
        ]
        returned = (slots.Y, slots.H_OUT, slots.C_OUT, slots.NEW_GATES, slots.PREVIOUS, slots.CELLS)
        outputs = [_output(operands.get(slot)) for slot in returned]
        return Call(outputs, [*tasks, Task(family, problem, operands)])

    def plan(self, args: LayerArgs, planner: Planner) -> Call:
        """The backward pass cannot be left to stock, so its kernels are made ready with these."""
        call = super().plan(args, planner)
        if args.saves and planner.needs:
            LAYER_BACKWARD.plan(for_backward(args, call), planner)
        return call


def for_backward(args: LayerArgs, forward: Call) -> LayerArgs:
    """Empty stand-ins for the arguments of a backward pass that wants every gradient."""
    y, _, _, gates, previous, cells = (
        None if o is None else args.x.new_empty_strided(o.shape, o.strides, dtype=o.dtype)
        for o in forward.outputs
    )
    return args._replace(grad=y, gates=gates, previous=previous, cells=cells, wanted=(True,) * 3)


class LayerBackward(_Pass):
    """Gives the gradients of x, h and c; those of the input's and of the state's products, whose
    sums are the biases'; and each direction's of its two weights."""

    def describe(self, args: LayerArgs, arch: Arch) -> Call:
        problem, operands = _recurrence(args, arch)
        of_a, of_p = (_output(operands.get(slot)) for slot in (slots.NEW_GATES, slots.HIDDEN_GATES))
        (of_x, *of_weights), tf32 = args.wanted, _uses_tf32(args, arch)
        dx, tasks = Output(args.x.shape, args.x.dtype), [Task(family, problem, operands)]
        of_state = [_output(operands.get(slot)) for slot in (slots.H_OUT, slots.C_OUT)]
        outputs = [dx if of_x else None, *of_state, of_a, of_p]
        assert args.previous is not None
        for i, weights in enumerate(args.directions):
            grads = (_matrix(of_a, i), _matrix(of_p or of_a, i))
            if of_x:
                tasks.append(_product(grads[0], _matrix(weights[0]), _matrix(dx), tf32, adds=i > 0))
            sources = (_matrix(args.x), _matrix(args.previous, i))
            for w, grad, source, wanted in zip(
                weights[:2], grads, sources, of_weights, strict=True
            ):
                outputs.append(dw := Output(w.shape, w.dtype) if wanted else None)
                tasks += [_product(grad.t, source, _matrix(dw), tf32)] if dw else []
        return Call(outputs, tasks)


def _output(operand: object) -> Output:
    return cast("Output", operand)


LAYER, LAYER_BACKWARD = Layer(LayerArgs), LayerBackward(LayerArgs)
