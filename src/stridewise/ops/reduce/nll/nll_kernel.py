"""loss[position] = -weight[target] * map[position, target], or 0 where the target is ignored.

Sums are taken in fp32 and in a fixed order: within each block, and then over the blocks.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import line, walk

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Walk
    from stridewise.ops.reduce.nll.solver import Targets


@triton.jit
def _targets(
    p_target, p_weight, targets: "Targets", i_block: tl.tensor, o_block: tl.tensor
) -> "Tensors":
    """The positions' classes, whether each counts, and their weights."""
    o_target, m_position = walk(targets.positions, i_block, o_block)
    b_target = tl.load(p_target + o_target, m_position, 0)
    m_given = m_position & (b_target != targets.ignore_index)
    m_counts = m_given & (b_target >= 0) & (b_target < targets.classes)
    tl.device_assert(m_counts == m_given, "a target is neither a class nor ignore_index")
    o_class = tl.where(m_counts, b_target, 0).to(tl.int32)
    b_weight = m_counts.to(tl.float32)
    if p_weight is not None:
        b_weight = tl.load(p_weight + o_class * targets.weight_stride, m_counts, 0.0).to(tl.float32)
    return o_class, m_counts, tl.where(m_counts == m_given, b_weight, float("nan"))


@triton.jit
def stridewise_nll_loss(
    p_map,
    p_target,
    p_weight,
    p_loss,  # each position's, or else two partial sums for each program
    p_total_weight,  # None if a second launch writes it
    targets: "Targets",
    positions: "Walk",
    class_stride: int,
    blocks: int,
    BLOCK: tl.constexpr,
) -> None:
    o_block, i_program = tl.arange(0, BLOCK), tl.program_id(0)
    b_losses, b_weights = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for i in range(i_program, blocks, tl.num_programs(0)):
        i_block = tl.cast(i, tl.int32)
        o_class, m_counts, b_weight = _targets(p_target, p_weight, targets, i_block, o_block)
        o_map, m_position = walk(positions, i_block, o_block)
        b_score = tl.load(p_map + o_map + o_class * class_stride, m_counts, 0.0).to(tl.float32)
        b_loss = 0.0 - b_weight * b_score
        if p_total_weight is None:
            b_losses, b_weights = b_losses + b_loss, b_weights + b_weight
        else:
            tl.store(
                p_loss + i_block * BLOCK + o_block, b_loss.to(p_loss.dtype.element_ty), m_position
            )
    if p_total_weight is None:
        tl.store(p_loss + 2 * i_program, tl.sum(b_losses))
        tl.store(p_loss + 2 * i_program + 1, tl.sum(b_weights))
    else:
        b_zero = tl.zeros((), p_total_weight.dtype.element_ty)
        tl.store(p_total_weight, b_zero, i_program == 0)


@triton.jit
def stridewise_nll_loss_total(
    p_partials, p_loss, p_total_weight, programs: int, BLOCK: tl.constexpr, MEAN: tl.constexpr
) -> None:
    o_program = tl.arange(0, BLOCK)
    loss = tl.sum(tl.load(p_partials + 2 * o_program, o_program < programs, 0.0))
    weight = tl.sum(tl.load(p_partials + 2 * o_program + 1, o_program < programs, 0.0))
    tl.store(p_loss, (tl.div_rn(loss, weight) if MEAN else loss).to(p_loss.dtype.element_ty))
    tl.store(p_total_weight, weight.to(p_total_weight.dtype.element_ty))


@triton.jit
def stridewise_nll_loss_backward(
    p_map,
    p_target,
    p_weight,
    p_grad,
    p_total_weight,  # None unless the loss is a mean
    targets: "Targets",
    positions: "Walk",
    classes: "Walk",
    grad_positions: "Walk",
    BLOCK: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
    CLASSES_INNER: tl.constexpr,
) -> None:
    i_block, o_block = tl.program_id(0), line(BLOCK, CLASSES_INNER)
    o_classes = line(BLOCK_CLASSES, not CLASSES_INNER)
    o_class, m_counts, b_weight = _targets(p_target, p_weight, targets, i_block, o_block)
    o_grad, m_grad = walk(grad_positions, i_block, o_block)
    b_grad = tl.load(p_grad + o_grad, m_grad, 0.0).to(tl.float32)
    if p_total_weight is not None:
        b_grad = b_grad / tl.load(p_total_weight).to(tl.float32)
    b_grad = tl.where(m_counts, -b_weight * b_grad, b_weight).to(p_map.dtype.element_ty)
    o_map, m_position = walk(positions, i_block, o_block)
    for i in range(tl.cdiv(targets.classes, BLOCK_CLASSES)):
        o_own, m_own = walk(classes, tl.cast(i, tl.int32), o_classes)
        b_tile = tl.where(i * BLOCK_CLASSES + o_classes == o_class, b_grad, tl.zeros_like(b_grad))
        tl.store(p_map + o_map + o_own, b_tile, m_position & m_own)
