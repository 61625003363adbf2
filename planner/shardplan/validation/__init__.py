"""Proves a plan: against the unsharded model on real ranks, or at full size on fake tensors."""

from shardplan.runtime.local_ranks import Rendezvous
from shardplan.validation.full_size import measure
from shardplan.validation.validating import validate

__all__ = ["Rendezvous", "measure", "validate"]
