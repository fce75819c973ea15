# During a drain, the only pod of the Deployment `checkout` keeps running until its replacement is
# Ready on another node.
apiVersion: joiner.dev/v1
kind: Cluster
metadata: {name: example}
spec:
  surge:
    namespaces: [default]
    timeout: 10m
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: checkout, namespace: default}
spec:
  replicas: 1
  selector: {matchLabels: {app: checkout}}
  template:
    metadata:
      labels: {app: checkout}
      annotations: {joiner.dev/surge: "true"}
    spec:
      containers:
        - name: app
          image: registry.k8s.io/pause:3.10
          resources: {requests: {cpu: 500m, memory: 512Mi}}
