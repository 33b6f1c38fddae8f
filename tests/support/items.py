"""Item buffers of whole numbers, for fixed cases."""

import numpy as np

import jaxreplay as jr
from tests.support.draws import row

LINEAR = jr.Proportional(alpha=1.0, epsilon=0.0)


def holding(priorities, capacity=None, sampler=LINEAR):
    """Items 0, 1, ... with these priorities."""
    buffer = jr.item_buffer(0, capacity or len(priorities), sampler=sampler)
    return buffer.add(np.arange(len(priorities)), priority=np.float32(priorities))


def contents(buffer):
    return buffer.peek(int(buffer.size))


def set_priorities(buffer, rows, priorities):
    return buffer.update_priorities(row(contents(buffer).index, np.array(rows)), priorities)


def priorities(buffer):
    return buffer.priorities(contents(buffer).index).tolist()
