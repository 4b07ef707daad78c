# Four whole-node workers, written for Kueue. They must share a block, and each Job of two must share a rack:
#
#   moorage allocate --cluster-file examples/racks.yaml -f examples/sliced-jobset.yaml
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: pretrain
  namespace: ml
spec:
  replicatedJobs:
    - name: workers
      replicas: 2
      template:
        spec:
          parallelism: 2
          completions: 2
          template:
            metadata:
              annotations:
                kueue.x-k8s.io/podset-required-topology: example.com/block
                kueue.x-k8s.io/podset-slice-required-topology: example.com/rack
            spec:
              restartPolicy: Never
              containers:
                - name: main
                  image: example.com/pretrain:1.0
                  resources:
                    limits: {nvidia.com/gpu: "8"}
