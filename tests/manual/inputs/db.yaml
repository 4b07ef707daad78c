apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  replicas: 2
  template:
    spec:
      containers:
        - {name: main, image: "example.com/db:1.0"}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        storageClassName: local
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
