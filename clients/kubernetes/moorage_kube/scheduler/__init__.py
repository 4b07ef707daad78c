"""`moorage schedule`: a Kubernetes scheduler that asks Moorage where pods go, and binds them there.

- `scheduler`: the main loop, which reserves a place for each pending pod or gang.
- `pending`: watches the pending pods, and groups them into gangs.
- `binding`: carries one reservation out in Kubernetes, or undoes it.
- `claims`, `extended_resources`, `volumes`: the steps of a binding.
- `writer`: keeps each write within the reservation's lease.
- `pod_status`: reports why a pod is pending.
"""
