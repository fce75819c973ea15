# Declares two Reserved Instances, and a Savings Plan for the c7i family.
# The NodeOverlay adds a licence fee of $0.10 an hour to instance types with more than 8 vCPUs.
apiVersion: joiner.dev/v1
kind: Cluster
metadata: {name: example}
spec:
  commitments:
    - {instanceType: m7i.xlarge, count: 2, expires: "2030-06-30"}
    - {family: c7i, discountPercent: 35, hourlyCost: 2.5}
---
apiVersion: karpenter.sh/v1alpha1
kind: NodeOverlay
metadata: {name: licence}
spec:
  requirements:
    - {key: karpenter.k8s.aws/instance-cpu, operator: Gt, values: ["8"]}
  priceAdjustment: "+0.10"
