apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 10001
  template:
    spec:
      containers:
        - name: main
          image: example.com/web:1.0
          resources:
            requests: {cpu: "1", memory: 1Gi}
