"""The worker process: start-up, the supervisor, TLS, health and metrics."""
