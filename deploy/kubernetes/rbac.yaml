# All that the scheduler may do. It cannot make, change or delete a pod, and reads no secret.
apiVersion: v1
kind: Namespace
metadata: {name: apportion}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: apportion, namespace: apportion}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: apportion}
rules:
  - {apiGroups: [""], resources: [nodes, pods, persistentvolumes, persistentvolumeclaims], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/binding, pods/eviction, events], verbs: [create]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: apportion}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: apportion}
subjects: [{kind: ServiceAccount, name: apportion, namespace: apportion}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: apportion, namespace: apportion}
rules:
  # The right to create cannot be narrowed to one name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [apportion], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: apportion, namespace: apportion}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: apportion}
subjects: [{kind: ServiceAccount, name: apportion, namespace: apportion}]
