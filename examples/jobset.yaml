# Two Jobs of two workers with a GPU each, all of which must be in one rack. Try:
#
#   moorage why --cluster-file examples/cluster.yaml -f examples/jobset.yaml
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
                kueue.x-k8s.io/podset-required-topology: example.com/rack
            spec:
              resourceClaims:
                - {name: gpu, resourceClaimTemplateName: one-gpu}
              containers:
                - name: main
                  image: example.com/pretrain:1.0
                  resources:
                    requests: {cpu: "8", memory: 16Gi}
                    claims: [{name: gpu}]
