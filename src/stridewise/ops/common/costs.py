"""How long a launch should take, and into how many parts its sum is worth cutting."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.recipe import WORKSPACE_LIMIT

# Measured on an H100. On other cards only the ratios of such figures matter.
MEMORY_BYTES = 22.3e3  # for each microsecond and multiprocessor
SPLIT_K_REDUCTION_US = 2.5  # the launch that adds up the parts
SPLIT_K_TRAFFIC_FACTOR = 1.3  # writing the parts and reading them, against moving them once
_FLOPS = {"half": 6.0e6, "tf32": 3.0e6, "fp32": 0.3e6}  # for each microsecond and multiprocessor
_CACHE_BYTES = 60e3

# The matrix units truncate as they accumulate. Over 130,000 terms that costs an H100 as much as
# rounding to bf16 does, so a longer sum than this is split, unless there is no memory for it.
_LONGEST_SUM = 49_152
_LAST_RESORT = 1e12


class Cost(NamedTuple):
    """What one tile takes, in microseconds."""

    launch: float
    block: float  # set-up and epilogue of one block
    step: float  # one step, with the multiprocessor kept busy
    lone_step: float  # one step, with nothing else to hide its latency
    misalignment_cost: float = 0.0  # the share by which a unit of `Work.misalignment` slows a step


class Work(NamedTuple):
    """What one launch has to do, with its sum in one part."""

    blocks: int
    steps: float  # in each block
    nbytes: int  # to and from memory
    misalignment: float = 0.0  # how awkward the loads are; each solver has its own measure
    slowdown: float = 1.0  # how much slower a step is for loads that are not whole vectors
    split_bytes: int = 0  # of one partial result; 0 if the sum cannot be split
    always_reduced: bool = False  # even one part is copied to the result afterwards
    store_bytes: float = 0.0  # stores that are not whole vectors, as traffic that nothing hides


def untimed(rows: int, columns: int, depth: int, precision: str, by_pointers: bool) -> Cost:
    """What a matrix product's tile should take, by its arithmetic and traffic."""
    item = 2 if precision == "half" else 4
    arithmetic = 2 * rows * columns * depth / _FLOPS[precision]
    step = max(arithmetic, (rows + columns) * depth * item / _CACHE_BYTES)
    if by_pointers and precision == "tf32":  # its operands are rounded in registers
        step *= 3
    return Cost(4.5, 0.3 + rows * columns / 20e3, step, max(step, 0.25), 0.2)


def predict(cost: Cost, blocks_per_sm: int, work: Work, num_splits: int, num_sms: int) -> float:
    launch, block, step, lone_step, misalignment_cost = cost
    blocks, steps, nbytes, misalignment, slowdown, split_bytes, always_reduced, store_bytes = work
    rate = MEMORY_BYTES * num_sms
    if num_splits > 1 or always_reduced:
        launch += SPLIT_K_REDUCTION_US + SPLIT_K_TRAFFIC_FACTOR * num_splits * split_bytes / rate
        steps = -(-steps // num_splits)
    else:
        launch += store_bytes / rate
    each = -(-blocks * num_splits // num_sms)
    steps *= slowdown * (1 + misalignment_cost * misalignment)
    busy = each * (block + steps * step)
    waiting = -(-each // blocks_per_sm) * (block + steps * lone_step)
    overlapped = (busy if busy > waiting else waiting) - block  # memory idles through the last one
    return float(launch + block + (overlapped**4 + (nbytes / rate) ** 4) ** 0.25)


def lower_bound(cost: Cost, blocks: int, steps: float, num_sms: int) -> float:
    """No split is predicted to be faster than this."""
    return cost.launch + blocks * (cost.block + steps * cost.step) / num_sms


def split_k_options(work: Work, depth: int, num_sms: int) -> list[tuple[int, float]]:
    """(Parts, penalty): the sum whole, and cut so as to fill one or more waves of blocks."""
    if not work.split_bytes:
        return [(1, 0.0)]
    blocks, steps = work.blocks, int(work.steps)
    most = min(steps // 2, WORKSPACE_LIMIT // work.split_bytes)
    least = min(most, -(-steps * depth // _LONGEST_SUM))
    if least > 1:
        found, spent, seen = [(1, _LAST_RESORT)], (least * blocks - 1) // num_sms, least - 1
    else:
        found, spent, seen = [(1, 0.0)], 0, 1
        if blocks >= 4 * num_sms or most < 2:
            return found
    for waves in (0.25, 0.5, 1, 2, 3, 4):
        wanted = min(most, int((spent + waves) * num_sms) // blocks)
        if wanted > seen:
            seen = wanted
            found.append((-(-steps // -(-steps // wanted)), 0.0))  # with no part left empty
    return found
