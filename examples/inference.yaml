# Five servers with two GPUs each, for the nodes of node-pools.yaml.
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat, namespace: ml}
spec:
  replicas: 5
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
    spec:
      nodeSelector: {team: serving}
      containers:
        - name: main
          image: example.com/chat:1.0
          resources:
            requests: {cpu: "16", memory: 128Gi}
            limits: {nvidia.com/gpu: "2"}
