"""The graph of a step, its replay, and what a change to the job would gain."""
