"""The three tables that every analysis reads: `Ops`, `Waits` and `Phases`.

A rank is not one thing that waits. Its actors are each thread that issues ops, and its GPU's
compute stream.
"""
