"""Finds why a job hangs or has died: the wait-for graph, desyncs, deaths and silent faults.

`check.py` is the way in. `waits` and `graph` say who waits for whom, `mismatches` and `desyncs`
where the ranks' calls differ, and `causes` which of that is a finding.
"""
