"""`joiner simulate`: Joiner's planner against a trace of pods, on a virtual clock and with no control plane.

trace.py                          the input
clock.py, cluster.py,             what stands in for time, for Kubernetes and for its workload controllers
workloads.py
account.py                        what stands in for EC2 and the table
provision.py, consolidate.py,     what stands in for the workflows of the same names; every decision is
drain.py                          `joiner.planning`'s
engine.py                         puts these together, and runs them
lower_bound.py, report.py,        the output
views.py
"""
