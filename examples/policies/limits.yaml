# Caps the whole cluster's cost, vCPUs and nodes, and the cost of the pool `default`.
# At a limit, pods of higher priority get nodes first.
apiVersion: joiner.dev/v1
kind: Cluster
metadata: {name: example}
spec:
  limits: {hourlyCost: 40, cpu: 2000, nodes: 300}
  pools:
    default:
      limits: {hourlyCost: 0.25}
