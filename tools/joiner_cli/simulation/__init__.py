"""`joiner simulate`: Joiner's planner against a trace of pods, on a virtual clock and with no control plane.

- trace.py reads the input.
- clock.py, cluster.py, workloads.py and account.py stand in for time, Kubernetes, its controllers and AWS.
- provision.py, consolidate.py and drain.py stand in for the workflows. Every decision is `joiner.planning`'s.
- engine.py puts these together, and runs them.
- lower_bound.py, report.py, views.py and charts.py make the output.
"""
