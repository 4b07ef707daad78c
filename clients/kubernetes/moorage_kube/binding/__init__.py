"""Writes a reservation to Kubernetes: allocates the pods' claims, binds their volumes, and binds the pods.

`reserve_and_bind`, `BindingFailed` and `Kubernetes` are public, for those who write a scheduler.

- `reserve_and_bind`: all of it in one call.
- `reservation`: a reservation's lease, which is renewed while its pods are bound.
- `units`: divides a reservation into the pods and gangs that are bound on their own.
- `cycle`: takes all the units of a reservation through the steps, and shares their calls to Moorage.
- `steps`: what is written for one unit, and how it is undone.
- `claims`, `extended_resources`, `volumes`, `victims`: the details of those steps.
- `writer`: keeps each write within the lease.
"""

from moorage_kube.api.client import Kubernetes
from moorage_kube.binding.reserve_and_bind import BindingFailed, reserve_and_bind

__all__ = ["BindingFailed", "Kubernetes", "reserve_and_bind"]
