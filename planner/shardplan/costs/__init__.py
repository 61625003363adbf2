"""What one kernel or collective costs on a cluster, and how launchers differ."""
