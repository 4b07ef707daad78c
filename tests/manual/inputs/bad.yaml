apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  containers:
    - name: main
      image: example.com/web:1.0
      resources:
        requests: {memory: 512MB}
