"""The element types that kernels take. Their names are Triton's."""

from __future__ import annotations

import struct
from typing import NamedTuple


class DType(NamedTuple):
    torch_name: str
    item_bytes: int
    # The class of arithmetic, by which tiles and rates are listed. Only floats have one. An fp32
    # problem that may round its operands has the further class "tf32".
    precision: str = ""


TABLE = {
    "fp32": DType("float32", 4, "fp32"),
    "fp16": DType("float16", 2, "half"),
    "bf16": DType("bfloat16", 2, "half"),
    "i32": DType("int32", 4),
    "i64": DType("int64", 8),
    "u8": DType("bool", 1),
}
PRECISION_BYTES = {t.precision: t.item_bytes for t in TABLE.values() if t.precision} | {"tf32": 4}


def to_fp32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])
