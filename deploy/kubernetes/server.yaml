# The scheduler, with its history on a volume. For more replicas, see docs/kubernetes.md.
# GKE admits a pod of this priority only where a quota names it.
apiVersion: v1
kind: ResourceQuota
metadata: {name: apportion, namespace: apportion}
spec:
  hard: {pods: "10"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-cluster-critical]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: apportion, namespace: apportion}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: apportion}
  template:
    metadata:
      labels: {app.kubernetes.io/name: apportion}
    spec:
      serviceAccountName: apportion
      priorityClassName: system-cluster-critical
      # Or the Service of some other program here could set APPORTION_ variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7170
        runAsGroup: 7170
        fsGroup: 7170
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: apportion
          image: apportion:0.1.0
          # A standby passes its clients on to the leader at this address.
          args: [server, --kubernetes, --listen, 0.0.0.0]
          env:
            - name: APPORTION_STORE
              valueFrom:
                secretKeyRef: {name: apportion, key: store, optional: true}
          resources:
            requests: {cpu: 200m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/apportion}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
