# Three whole-node workers, written for Kueue. They must share a rack, and no rack has three nodes:
#
#   moorage allocate --cluster-file examples/racks.yaml -f examples/big-job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: big
  namespace: ml
spec:
  parallelism: 3
  completions: 3
  template:
    metadata:
      annotations:
        kueue.x-k8s.io/podset-required-topology: example.com/rack
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: example.com/pretrain:1.0
          resources:
            limits: {nvidia.com/gpu: "8"}
