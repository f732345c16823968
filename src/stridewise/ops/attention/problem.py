"""out = dropout(softmax(scale * q @ k.T + mask)) @ v, or its gradients."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from stridewise.core.view import View

Q, K, V, MASK, SEED, OUT, STATS, GRAD, DQ, DK, DV, DMASK, PARTIALS, ROW_SCRATCH = range(14)  # slots

MAX_HEAD_DIM = 512


class AttentionProblem(NamedTuple):
    """Tensors are [batch, heads, length, head_dim], and broadcast ones are expanded."""

    q: View
    k: View  # each key head serves a group of query heads (GQA)
    v: View
    mask: View | None  # [batch, heads, queries, keys]: "u8" to keep a score, or a float to add
    seed: View | None  # one i64, if there is dropout
    out: View
    stats: View  # fp32 [2, rows]: the LSE in two terms, the row max and -log2 of the row sum
    grad: View | None = None  # this and the next four are set only in the backward pass
    dq: View | None = None
    dk: View | None = None
    dv: View | None = None
    dmask: View | None = None  # of size 1 wherever the mask is broadcast
    causal: bool = False
    scale: float = 1.0
    dropout: float = 0.0
    tf32: bool = False
    library: str = "FLASH"  # the backend that stock would take: MATH, FLASH, EFFICIENT or CUDNN

    @property
    def vendor_is_fused(self) -> bool:
        """Whether stock has a fused kernel. Its math backend holds every score in memory."""
        return self.library != "MATH"

    @property
    def operands(self) -> tuple[View | None, ...]:
        return self[:PARTIALS]  # type: ignore[return-value]

    @property
    def qkv(self) -> tuple[View, View, View]:
        return self.q, self.k, self.v

    @property
    def queries(self) -> int:
        return self.q.shape[2]

    @property
    def keys(self) -> int:
        return self.k.shape[2]

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    @property
    def rows(self) -> int:
        return prod(self.q.shape[:3])

    @property
    def head_dim(self) -> int:
        return max(self.q.shape[3], self.v.shape[3])

    @property
    def flops(self) -> int:
        """The flops of the forward pass's two GEMMs, or of the backward pass's five."""
        scores = self.rows * self.keys // (2 if self.causal else 1)
        return scores * (self.q.shape[3] + self.v.shape[3]) * (5 if self.grad else 2)


def describe(problem: AttentionProblem) -> str:
    q, k = ("x".join(map(str, view.shape)) for view in (problem.q, problem.k))
    traits = {"causal": problem.causal, "masked": problem.mask, "dropout": problem.seed}
    dtype, which = "tf32" if problem.tf32 else problem.q.dtype, "bwd" if problem.grad else "fwd"
    return " ".join(["attention", which, dtype, q, "on", k, *[t for t in traits if traits[t]]])
