"""Message sizes from what torch records about a collective."""

import math
from typing import Any

# Both of torch's spellings: ScalarType names on kernels, C++ names in `Input type`.
_ELEMENT_BYTES = {
    name: size
    for size, names in {
        1: "byte,char,bool,unsigned char,signed char,uint8,int8",
        2: "half,bfloat16,short,short int,uint16,short unsigned int",
        4: "float,int,uint32,unsigned int",
        8: "double,long,long int,long long,uint64,long unsigned int,complexfloat,complex<float>",
        16: "complexdouble,complex<double>",
    }.items()
    for name in names.split(",")
}


def natural(value: Any) -> int | None:
    """`value` as a count that fits the table, or None."""
    if (isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20) or (
        isinstance(value, float) and value.is_integer()
    ):
        value = int(value)
    return value if type(value) is int and 0 <= value < 2**62 else None


def byte_count(elements: int | None, dtype: Any) -> int | None:
    name = str(dtype).lower().removeprefix("c10::")
    size = 1 if name.startswith(("float8", "float4")) else _ELEMENT_BYTES.get(name)
    return natural(elements * size) if elements is not None and size else None


def input_bytes(dims: Any, types: Any) -> int | None:
    """The size of an op's input tensors, where shapes were recorded."""
    try:
        inputs = list(zip(dims, types, strict=True))
        sizes = [
            byte_count(math.prod(map(int, shape[:16])), dtype) for shape, dtype in inputs if dtype
        ]
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    known = [size for size in sizes if size is not None]
    return natural(sum(known)) if known and len(known) == len(sizes) else None
