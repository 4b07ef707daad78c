apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 3
  template:
    spec:
      containers:
        - name: main
          image: example.com/web:1.0
          resources:
            requests: {cpu: "8", memory: 16Gi}
