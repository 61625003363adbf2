"""What the process that ranks are forked from does first, so that no rank has to. It must start no thread."""

import gc

import highspy  # noqa: F401
import peft  # noqa: F401
import torch._dynamo
import torch.distributed.checkpoint
import torch.export._trace
import torch.testing._comparison

import shardplan.validation
import tests.training.oracle  # noqa: F401
from shardplan.cluster import load_cluster
from tests import zoo

torch.set_num_threads(1)  # as in a rank; a pool of threads would not survive the fork
load_cluster("cpu:2")
# A first trace imports much of sympy and torch._inductor, and fills torch's tables of operators.
if not torch.cuda.device_count():  # it may also start CUDA, which a forked process then cannot use
    shardplan.capture(zoo.model("llama"), zoo.inputs("llama"))

gc.freeze()  # or a rank's first collection would copy every page that it shares
