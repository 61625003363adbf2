"""Jobs, the store, the queue and the worker loop: the heavy work, away from the process that answers requests."""
