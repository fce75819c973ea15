# Granted only with `placement: bind`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: joiner-bind}
rules:
  - {apiGroups: [""], resources: [pods/binding], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: joiner-bind}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: joiner-bind}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: joiner}]
