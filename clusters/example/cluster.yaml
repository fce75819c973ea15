apiVersion: joiner.dev/v1
kind: Cluster
metadata:
  name: example # the name of the EKS cluster
spec:
  region: us-east-1
  kubernetesVersion: "1.34"
  triggers: [watch]
  limits:
    hourlyCost: 40
