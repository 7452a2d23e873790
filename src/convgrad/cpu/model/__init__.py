"""The machine as the planner sees it, and what work on it costs. Nothing here reads a clock."""
