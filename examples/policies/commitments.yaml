# Two Reserved Instances, a Savings Plan for one family, and a licence fee as Karpenter's NodeOverlay.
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
