"""From a call to its plan: the cache, the planner, the choice of a backend and the trace."""
