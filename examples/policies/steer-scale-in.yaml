# When a Deployment in the namespace `default` is scaled in, it loses its pods on the newest nodes first.
# Those nodes then leave with fewer evictions.
apiVersion: joiner.dev/v1
kind: Cluster
metadata: {name: example}
spec:
  steerScaleIn:
    namespaces: [default]
