"""The pass that starts each gather ahead of the FSDP group that needs it."""

PREFETCH_DISTANCE = 1
"""How many FSDP groups ahead a gather starts. The simulator, the executor and the solver's objective all follow it."""
