"""The bridge to a live Kubernetes cluster: a mirror and a scheduler, built on the public client alone."""
