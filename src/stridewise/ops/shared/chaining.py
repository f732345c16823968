"""Lets a kernel start while the one before it finishes (NVIDIA's programmatic dependent launch).

A chained kernel must call `await_previous` before it touches memory that the kernel before it
uses, and in any case before it ends, so that waiting for one kernel waits for all before it.
"""

import triton
import triton.language as tl


@triton.jit
def await_previous(CHAINED: tl.constexpr) -> None:
    """Also allows the next kernel to start, up to its own wait."""
    if CHAINED:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0",
            "=r",
            [],
            tl.int32,
            False,
            1,
        )
