# Two Karpenter NodePools, and the node sizes that they choose from. The prices are made up. Try:
#
#   moorage scale-up --cluster-file examples/racks.yaml -t examples/node-pools.yaml -f examples/inference.yaml
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: reserved}
spec:
  weight: 50
  limits: {nvidia.com/gpu: 8}
  template:
    metadata:
      labels: {team: serving}
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [reserved]}
        - {key: karpenter.k8s.aws/instance-family, operator: In, values: [p5]}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: on-demand}
spec:
  template:
    metadata:
      labels: {team: serving}
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: karpenter.k8s.aws/instance-category, operator: In, values: [g, p]}
        - {key: topology.kubernetes.io/zone, operator: In, values: [us-east-1a, us-east-1b]}
---
- {name: g6e.2xlarge, price: 2, capacity: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 1}}
- {name: g6e.12xlarge, price: 10, capacity: {cpu: 48, memory: 384Gi, nvidia.com/gpu: 4}}
- {name: p5.48xlarge, price: 55, capacity: {cpu: 192, memory: 2Ti, nvidia.com/gpu: 8}}
