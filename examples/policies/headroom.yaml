# Keeps room for four more pods during working hours.
# The CapacityBuffer keeps room for 25% more pods of the Deployment `web` at all times.
apiVersion: joiner.dev/v1
kind: Cluster
metadata: {name: example}
spec:
  timeZone: America/New_York
  pools:
    default:
      headroom:
        - replicas: 4
          requests: {cpu: 1, memory: 2Gi}
          from: "0 8 * * mon-fri"
          until: "0 18 * * mon-fri"
---
apiVersion: autoscaling.x-k8s.io/v1beta1
kind: CapacityBuffer
metadata: {name: web, namespace: default}
spec:
  scalableRef: {apiGroup: apps, kind: Deployment, name: web}
  percentage: 25
