# Redis, three workers and a balancer: `docker compose up --build`, then call 127.0.0.1:50051.
# Only the balancer is published, and only on loopback, since nothing here uses TLS or tokens.
name: moorage

x-worker: &worker
  build: .
  command:
    - serve
    - --store=redis://redis:6379
    - --listen=0.0.0.0:50051
    - --metrics-listen=0.0.0.0:9464
    # The balancer spreads each call, so nothing is gained by making it reconnect.
    - --max-connection-age=0
    - --grace-period=20s
  stop_grace_period: 25s
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  depends_on:
    redis: {condition: service_healthy}
  healthcheck:
    test: [CMD, moorage, clusters, --server=127.0.0.1:50051, --timeout=3s]
    interval: 10s
    timeout: 8s
    start_period: 20s

services:
  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction, --save, ""]
    restart: unless-stopped
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 2s
      retries: 30

  worker-1: *worker
  worker-2: *worker
  worker-3: *worker

  balancer:
    image: nginx:1.28
    restart: unless-stopped
    ports: ["127.0.0.1:50051:50051"]
    volumes: ["./deploy/nginx.conf:/etc/nginx/nginx.conf:ro"]
    depends_on:
      worker-1: {condition: service_healthy}
      worker-2: {condition: service_healthy}
      worker-3: {condition: service_healthy}

volumes:
  redis:
