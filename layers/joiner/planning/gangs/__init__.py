"""Gangs and ProvisioningRequests: their pods, their status, and the nodes to give back.

provisioning/all_or_nothing.py plans for them.
"""
