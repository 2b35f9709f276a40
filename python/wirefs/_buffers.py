"""What can be read into and written from."""

from __future__ import annotations

import ctypes
from typing import Any


def as_buffer(data: Any) -> Any:
    """`data`, or the memory of a PyTorch tensor, which has no buffer protocol."""
    if not hasattr(data, "data_ptr"):
        # ctypes leaves the strides out of its buffers, and a view fills them in.
        return memoryview(data) if isinstance(data, ctypes.Array) else data
    if data.device.type != "cpu" or not data.is_contiguous() or data.is_conj() or data.is_neg():
        raise ValueError("a tensor must be contiguous, and in the CPU's memory, pinned or not")
    memory: Any = (ctypes.c_ubyte * data.nbytes).from_address(data.data_ptr())
    memory.keeps_alive = data.untyped_storage()
    return memoryview(memory)
