"""Python's cycle collector walks every live object again and again while many are made, and finds nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 200_000


@contextmanager
def seldom_collected() -> Iterator[None]:
    """For work that imports or builds much and drops little. Also a decorator."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _THRESHOLD:  # an outer block's or another thread's to put back
        yield
        return
    gc.set_threshold(_THRESHOLD, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
