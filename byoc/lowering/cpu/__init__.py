"""The schedules for CPUs, and the choice among them."""
