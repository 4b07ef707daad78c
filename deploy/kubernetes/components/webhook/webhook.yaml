apiVersion: v1
kind: ServiceAccount
metadata: {name: moorage-webhook, namespace: moorage}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: moorage-webhook}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: moorage-webhook}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-webhook}
subjects: [{kind: ServiceAccount, name: moorage-webhook, namespace: moorage}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: moorage-webhook, namespace: moorage}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: moorage-webhook}
  template:
    metadata:
      labels: {app.kubernetes.io/name: moorage-webhook}
    spec:
      serviceAccountName: moorage-webhook
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: moorage-webhook}
      containers:
        - name: webhook
          image: moorage
          args:
            - webhook
            - --server=moorage:50051
            - --listen=:8443
            - --tls-cert=/etc/moorage/tls.crt
            - --tls-key=/etc/moorage/tls.key
            - --metrics-listen=:9464
          ports:
            - {name: https, containerPort: 8443}
            - {name: metrics, containerPort: 9464}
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
          # The API server keeps calling a copy until it has been taken out of the Service.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: tls, mountPath: /etc/moorage, readOnly: true}]
      volumes:
        - name: tls
          secret: {secretName: moorage-webhook-tls}
---
apiVersion: v1
kind: Service
metadata: {name: moorage-webhook, namespace: moorage}
spec:
  selector: {app.kubernetes.io/name: moorage-webhook}
  ports: [{name: https, port: 443, targetPort: https}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: moorage-webhook, namespace: moorage}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: moorage-webhook}
