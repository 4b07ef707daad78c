"""`moorage schedule`: binds a live cluster's pending pods."""
