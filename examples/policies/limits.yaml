# At a limit, the pods of higher priority are served first.
apiVersion: joiner.dev/v1
kind: Cluster
metadata: {name: example}
spec:
  limits: {hourlyCost: 40, cpu: 2000, nodes: 300}
  pools:
    default:
      limits: {hourlyCost: 0.25}
