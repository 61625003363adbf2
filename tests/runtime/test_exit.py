"""A rank that has finished its work ends with status 0."""

import subprocess
import sys

LATE_THREAD = """
import threading, time, torch, torch.distributed as dist
from shardplan.runtime import Groups

freeing = threading.Event()

class SlowToFree:
    def __del__(self):
        if threading.current_thread() is not threading.main_thread():
            freeing.set()
            time.sleep(0.03)

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
held = Groups.of((1,)).group([0])  # as a parallelized model's mesh holds it
while not freeing.is_set():
    tensor = torch.zeros(2**20)
    tensor.note = SlowToFree()
    dist.all_gather([torch.empty_like(tensor)], tensor, async_op=True)
    del tensor
    freeing.wait(0.1)
dist.destroy_process_group()
"""


def test_a_gloo_thread_that_is_late_to_free_a_tensor_does_not_abort_the_exit():
    done = subprocess.run([sys.executable, "-c", LATE_THREAD], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
