"""What the planner knows of each card."""
