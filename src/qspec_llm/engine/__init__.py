"""Turns requests into passes: the scheduler, the round, the planner and the draft sources."""
