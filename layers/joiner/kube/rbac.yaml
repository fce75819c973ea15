# What Joiner's Lambdas may do in the cluster. The stack's access entries put them in these groups.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: joiner}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch, delete]}
  - {apiGroups: [""], resources: [namespaces, persistentvolumeclaims, persistentvolumes], verbs: [list]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, volumeattachments], verbs: [list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list]}
  # For the pods that a scale-up has yet to create.
  - {apiGroups: [apps], resources: [replicasets], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: joiner}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: joiner}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: joiner}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: joiner-watch}
rules:
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: joiner-watch}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: joiner-watch}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: joiner-watch}]
---
# Used only if the cluster has resource claims, PodGroups or ProvisioningRequests.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: joiner-batch}
rules:
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceclaims, resourceclaimtemplates, resourceslices]
    verbs: [list]
  - {apiGroups: [scheduling.k8s.io, scheduling.volcano.sh, scheduling.x-k8s.io], resources: [podgroups], verbs: [list]}
  - {apiGroups: [autoscaling.x-k8s.io], resources: [provisioningrequests], verbs: [list]}
  - {apiGroups: [autoscaling.x-k8s.io], resources: [provisioningrequests/status], verbs: [patch]}
  - {apiGroups: [""], resources: [podtemplates], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: joiner-batch}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: joiner-batch}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: joiner}]
---
# Used only with livePools.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: joiner-live-pools}
rules:
  - {apiGroups: [karpenter.sh, karpenter.k8s.aws], resources: [nodepools, ec2nodeclasses], verbs: [list]}
  - {apiGroups: [karpenter.sh, karpenter.k8s.aws], resources: [nodepools/status, ec2nodeclasses/status], verbs: [patch]}
  - {apiGroups: [karpenter.sh, autoscaling.x-k8s.io], resources: [nodeoverlays, capacitybuffers], verbs: [list]}
  - apiGroups: [karpenter.sh, autoscaling.x-k8s.io]
    resources: [nodeoverlays/status, capacitybuffers/status]
    verbs: [patch]
  # The pod templates that live CapacityBuffers refer to.
  - {apiGroups: [""], resources: [podtemplates], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments, statefulsets, replicasets], verbs: [get]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [nodepools.karpenter.sh, ec2nodeclasses.karpenter.k8s.aws]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: joiner-live-pools}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: joiner-live-pools}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: joiner}]
