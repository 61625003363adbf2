"""The peak of a rank's live tensor bytes, as torch's CPU allocator counts them."""

import contextlib
import ctypes
import gc
from pathlib import Path

import torch


@contextlib.contextmanager
def counting_bytes():
    """Gives a function that runs a call, and returns its peak over the tensors made since this block began.

    That covers tensors which only C++ holds, such as DDP's buckets, and kernels' temporaries. Drop them all before
    the block ends. The profiler alone would miss what gloo's threads free, so the allocator's own count is turned on.
    """
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    is_counting = ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage")
    gc.collect()
    is_counting.value = True
    try:
        before = _most_allocated(lambda: torch.empty(1, dtype=torch.uint8)) - 1
        yield lambda call: _most_allocated(call) - before
    finally:
        gc.collect()
        is_counting.value = False


def _most_allocated(call):
    gc.collect()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events, most = list(profile.kineto_results.experimental_event_tree()), 0
    while events:
        event = events.pop()
        events += event.children
        if event.name == "[memory]":
            most = max(most, event.extra_fields.total_allocated)
    return most
