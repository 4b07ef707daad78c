apiVersion: v1
kind: ServiceAccount
metadata: {name: moorage-schedule, namespace: moorage}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: moorage-schedule}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods/binding]
    verbs: [create]
  # To set the PodScheduled condition, and the name of the claim for extended resources.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # That claim's owner reference blocks its pod's deletion. Some clusters allow setting one only with this right.
  - apiGroups: [""]
    resources: [pods/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get, patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  # Only claims for extended resources are created and deleted.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, patch, create, delete]
  # To write an allocation. Newer clusters also require resourceclaims/binding for that.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status, resourceclaims/binding]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: moorage-schedule}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-schedule}
subjects: [{kind: ServiceAccount, name: moorage-schedule, namespace: moorage}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: moorage-schedule, namespace: moorage}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: moorage-schedule}
  template:
    metadata:
      labels: {app.kubernetes.io/name: moorage-schedule}
    spec:
      serviceAccountName: moorage-schedule
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: schedule
          image: moorage
          args: [schedule, "--server=moorage:50051", "--metrics-listen=:9464"]
          ports: [{name: metrics, containerPort: 9464}]
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
