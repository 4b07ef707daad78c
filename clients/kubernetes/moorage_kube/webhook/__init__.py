"""`moorage webhook`, an admission webhook that reserves in Moorage whatever other schedulers give out.

- `server`: serves AdmissionReviews over HTTPS, and counts and logs the answers.
- `tls`: the server's certificate, which may be replaced while it runs.
- `writes`: finds the binding or the claim's allocation in a review.
- `admission`: decides whether that write may go ahead.
- `amounts`: whether a write takes just what is reserved.
- `lookups`: what it reads about a pod from Moorage and from Kubernetes.
- `allowed_writes`: how copies of the webhook tell each other which writes they have allowed.
- `demands`: the pods and device choices that Moorage is asked about.
"""
