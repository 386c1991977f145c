"""The planner: what a job needs and how it should run, worked out from sizes alone before any weight loads."""
