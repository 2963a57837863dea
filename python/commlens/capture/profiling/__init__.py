"""`commlens.profile`: a schedule, and the tools that follow it."""
