"""The Hopper instructions that Gluon cannot express with run-time addresses, as inline PTX.

A tensor here has one element for each thread, so it is one register. A shared-memory address is a
byte offset in the pages, which are the kernel's largest allocation and so come first.
"""

from typing import TYPE_CHECKING

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors


@gluon.constexpr_function
def _repeated(item: object, count: int) -> tuple[object, ...]:
    return (item,) * count


@gluon.constexpr_function
def _tied(count: int, others: str) -> str:
    """The constraints of `count` fp32 registers that are updated in place."""
    return ",".join(["=f"] * count + [str(i) for i in range(count)]) + others


@gluon.constexpr_function
def _wgmma(count: int, dtype: gl.dtype, transposed: bool) -> str:
    sums = ", ".join([f"${i}" for i in range(count)])
    a, b, c, d, low, high = [f"${2 * count + i}" for i in range(6)]
    kind = {"fp16": "k16.f32.f16.f16", "bf16": "k16.f32.bf16.bf16", "fp32": "k8.f32.tf32.tf32"}
    flag = "" if dtype.name == "fp32" else f", {int(transposed)}"
    return (
        f"{{ .reg .b64 descriptor; mov.b64 descriptor, {{{low}, {high}}};"
        f" wgmma.mma_async.sync.aligned.m64n{2 * count}{kind[dtype.name]}"
        f" {{{sums}}}, {{{a}, {b}, {c}, {d}}}, descriptor, 1, 1, 1{flag}; }}"
    )


@gluon.jit
def run(ASM: gl.constexpr, CONSTRAINTS: gl.constexpr, arguments: "Tensors") -> gl.tensor:
    """An instruction with a side effect. $0 is a 32-bit result, which it need not write."""
    return gl.inline_asm_elementwise(ASM, CONSTRAINTS, arguments, gl.int32, False, 1)


@gluon.jit
def threads() -> gl.tensor:
    """The index of each of the 256 consumer threads."""
    return gl.arange(0, 256, gl.BlockedLayout([1], [32], [8], [0]))


@gluon.jit
def first_page() -> gl.tensor:
    """The address of the pages in the shared window."""
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", (), gl.int32, True, 1)


@gluon.jit
def swizzled(o_at: gl.tensor, span: "gl.tensor | int") -> gl.tensor:
    """Where TMA puts a byte of a tile whose rows are `span` bytes."""
    return o_at ^ ((o_at >> 3) & (span - 16))


@gluon.jit
def load_word(o_at: gl.tensor) -> gl.tensor:
    return run("ld.shared.b32 $0, [$1];", "=r,r", (o_at,))


@gluon.jit
def store_word(o_at: gl.tensor, b_word: gl.tensor) -> None:
    run("st.shared.b32 [$1], $2;", "=r,r,r", (o_at, b_word))


@gluon.jit
def load_matrices(o_row: gl.tensor, TRANSPOSED: gl.constexpr) -> "Tensors":
    """Four matrices of 8 rows by 16 bytes. Each lane of a warp gives the address of one row."""
    ASM: gl.constexpr = (
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];"
        if TRANSPOSED
        else "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    )
    return gl.inline_asm_elementwise(
        ASM, "=r,=r,=r,=r,r", (o_row,), _repeated(gl.int32, 4), False, 1
    )


@gluon.jit
def join_halves(
    b_low: gl.tensor, LOW_HALF: gl.constexpr, b_high: gl.tensor, HIGH_HALF: gl.constexpr
) -> gl.tensor:
    """A word made of one half of each of two words."""
    selector = gl.to_tensor(0x5410 + 0x22 * LOW_HALF + 0x2200 * HIGH_HALF)
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", (b_low, b_high, selector), gl.int32, True, 1
    )


@gluon.jit
def pack(b_low: gl.tensor, b_high: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Two fp32 values, rounded to the halves of a word."""
    ASM: gl.constexpr = (
        "cvt.rn.f16x2.f32 $0, $2, $1;" if DTYPE.is_fp16() else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(ASM, "=r,f,f", (b_low, b_high), gl.int32, True, 1)


@gluon.jit
def zeros(BLOCKS: gl.constexpr, COLUMNS: gl.constexpr) -> "tuple[Tensors, ...]":
    """Accumulators. In each run of 8 columns, lane 4g + q has columns 2q and 2q + 1 of its warp's
    row g, and then those of row g + 8."""
    b_zero, block, blocks = (threads() * 0).to(gl.float32), (), ()
    for _ in gl.static_range(COLUMNS // 2):
        block = block + (b_zero,)
    for _ in gl.static_range(BLOCKS):
        blocks = blocks + (block,)
    return blocks


@gluon.jit
def begin_products() -> None:
    run("wgmma.fence.sync.aligned;", "=r", ())


@gluon.jit
def multiply_add(
    sums: "Tensors",
    left: "Tensors",
    low: gl.tensor,
    high: gl.tensor,
    DTYPE: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> "Tensors":
    """Starts one wgmma step. `low` and `high` are the descriptor of its right operand, whose
    columns are contiguous if it is TRANSPOSED."""
    COUNT: gl.constexpr = len(sums)
    return gl.inline_asm_elementwise(
        _wgmma(COUNT, DTYPE, TRANSPOSED),
        _tied(COUNT, ",r,r,r,r,r,r"),
        sums + left + (low, high),
        _repeated(gl.float32, COUNT),
        False,
        1,
    )


@gluon.jit
def end_products() -> None:
    """Waits for the products before these, so that their left operands' registers are free."""
    run("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;", "=r", ())


@gluon.jit
def finished(blocks: "tuple[Tensors, ...]") -> "tuple[Tensors, ...]":
    """Waits for all products. The sums pass through an empty instruction, so that no use of them
    can move before the wait."""
    COUNT: gl.constexpr = len(blocks[0])
    run("wgmma.wait_group.sync.aligned 0;", "=r", ())
    done = ()
    for i in gl.static_range(len(blocks)):
        sums = gl.inline_asm_elementwise(
            "", _tied(COUNT, ""), blocks[i], _repeated(gl.float32, COUNT), False, 1
        )
        done = done + (sums,)
    return done
