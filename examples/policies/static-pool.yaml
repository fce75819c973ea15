# A static pool, which has three nodes whatever the demand.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: fixed}
spec:
  replicas: 3
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: node.kubernetes.io/instance-type, operator: In, values: [m7i.large]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
