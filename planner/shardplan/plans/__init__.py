"""Workloads, recipes and plans; the simulator; and plans in words."""
