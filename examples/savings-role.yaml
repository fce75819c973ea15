# The rights that `joiner savings` needs. The command only lists objects.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: joiner-savings}
rules:
  - {apiGroups: [""], resources: [nodes, pods, namespaces, persistentvolumeclaims, persistentvolumes], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes], verbs: [list]}
  - {apiGroups: [karpenter.sh, karpenter.k8s.aws], resources: [nodepools, ec2nodeclasses], verbs: [list]}
  # Only for a cluster that has resource claims or PodGroups.
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceclaims, resourceclaimtemplates, resourceslices], verbs: [list]}
  - {apiGroups: [scheduling.k8s.io, scheduling.volcano.sh, scheduling.x-k8s.io], resources: [podgroups], verbs: [list]}
