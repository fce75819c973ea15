"""Dynamic resource allocation: turns resource claims and devices into resources that the planner can pack."""
