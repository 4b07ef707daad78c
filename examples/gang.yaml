# Four workers with a GPU each. To place all of them in one rack, or none:
#
#   moorage reserve -f examples/gang.yaml --topology-key example.com/rack
apiVersion: batch/v1
kind: Job
metadata:
  name: allreduce
  namespace: ml
spec:
  parallelism: 4
  completions: 4
  completionMode: Indexed
  template:
    spec:
      restartPolicy: Never
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: one-gpu}
      containers:
        - name: main
          image: example.com/allreduce:1.0
          resources:
            requests: {cpu: "8", memory: 16Gi}
            claims: [{name: gpu}]
