"""Host memory for windows. It is used again, because fresh pages cost more than the copy that fills them."""

import collections
import contextlib
import math
import weakref

import numpy as np

# XLA on a CPU reads host memory in place if it is aligned like this.
_ALIGNMENT = 64
# The C library recycles smaller blocks by itself. Larger ones are too much to keep.
_SIZES_TO_KEEP = range(2**17, 2**25 + 1)

# Any thread may add to this at any time.
_spares: collections.deque[np.ndarray] = collections.deque()


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an aligned array. Its memory is handed out again only after its last view, or JAX, lets go of it."""
    size = math.prod(shape) * dtype.itemsize
    if size in _SIZES_TO_KEEP:
        block = _block(size + _ALIGNMENT)
        # A view refers to the first array in its chain whose base is no array, so all views keep this one alive.
        memory = np.frombuffer(block.data, np.uint8)
        weakref.finalize(memory, _spares.append, block)
    else:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _block(size: int) -> np.ndarray:
    """Takes a spare. If none fits, all are freed first, so windows never take more memory than they once needed."""
    with contextlib.suppress(IndexError):  # A loop in another thread took the last.
        for _ in range(len(_spares)):
            if (block := _spares.popleft()).size == size:
                return block
            _spares.append(block)
    _spares.clear()
    return np.empty(size, np.uint8)
