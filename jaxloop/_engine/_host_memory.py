"""Host arrays for stacked batches. Their memory is recycled: new pages make a small evaluation 10 to 15% slower."""

import collections
import contextlib
import math
import weakref

import numpy as np

# XLA on a CPU reads host memory in place if it is aligned like this.
_ALIGNMENT = 64
# The C library recycles less than this by itself, and more is too much to hold on to.
_RECYCLED_SIZES = range(2**17, 2**22)

# A buffer arrives here from whichever thread lets go of it last.
_free_buffers: collections.deque[np.ndarray] = collections.deque(maxlen=16)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an aligned array. Its memory is not used again while a view of it, or JAX, holds it."""
    size = math.prod(shape) * dtype.itemsize
    if size in _RECYCLED_SIZES:
        buffer = _buffer_of(size + _ALIGNMENT)
        # NumPy's views skip over arrays that are views themselves, but not over one of a `memoryview`.
        memory = np.frombuffer(buffer.data, np.uint8)
        weakref.finalize(memory, _free_buffers.append, buffer)
    else:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _buffer_of(size: int) -> np.ndarray:
    with contextlib.suppress(IndexError):  # A loop in another thread took the last one.
        for _ in range(len(_free_buffers)):
            buffer = _free_buffers.popleft()
            if buffer.size == size:
                return buffer
            _free_buffers.append(buffer)
    return np.empty(size, np.uint8)
