# The first 4 vCPUs of the pool `mixed` are on-demand, and at most 70% of all its vCPUs are spot.
apiVersion: joiner.dev/v1
kind: Cluster
metadata: {name: example}
spec:
  pools:
    mixed:
      spotPercent: 70
      onDemandFloor: 4
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: mixed}
spec:
  weight: 10
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: karpenter.k8s.aws/instance-family, operator: In, values: [c7i, m7i, r7i]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [spot, on-demand]}
  disruption: {consolidationPolicy: WhenEmpty, consolidateAfter: 1m}
