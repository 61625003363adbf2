"""What the process that ranks are forked from imports, so that no rank has to."""

import gc

import peft  # noqa: F401
import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.pipelining
import torch.export._trace
import torch.testing._comparison  # noqa: F401

import shardplan.validation  # noqa: F401
import tests.training.oracle
import tests.zoo  # noqa: F401

gc.freeze()  # or a rank's first collection would copy every page that it shares
