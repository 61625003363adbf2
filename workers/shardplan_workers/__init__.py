"""Does the heavy work of the service, away from the process that answers requests."""
