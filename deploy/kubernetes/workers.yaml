# Workers never talk to Kubernetes, so they get no token.
apiVersion: apps/v1
kind: Deployment
metadata: {name: moorage-worker, namespace: moorage}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: moorage-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: moorage-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: moorage
          args: [serve, "--store=redis://redis:6379", "--listen=0.0.0.0:50051", "--metrics-listen=0.0.0.0:9464"]
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            grpc: {port: 50051}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
# Headless, so that a client sees every worker and spreads its calls. A cluster IP would spread only connections.
apiVersion: v1
kind: Service
metadata: {name: moorage, namespace: moorage}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: moorage-worker}
  ports: [{name: grpc, port: 50051}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: moorage-worker, namespace: moorage}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: moorage-worker}
---
# The workers ask for no token, so only this namespace may call them. Anyone may read the metrics.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: moorage-worker, namespace: moorage}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: moorage-worker}
  ingress:
    - from: [{podSelector: {}}]
      ports: [{port: 50051}]
    - ports: [{port: 9464}]
