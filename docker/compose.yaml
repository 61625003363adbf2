# Needs REDIS_PASSWORD and SHARDPLAN_API_KEYS in the environment. `--profile gpu` adds a GPU worker.
name: shardplan

x-shardplan: &shardplan
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s
  depends_on:
    redis: {condition: service_healthy}
  environment: &store
    SHARDPLAN_REDIS_URL: redis://:${REDIS_PASSWORD:?set it to letters and digits}@redis:6379/0

x-worker-health: &worker-health
  test: [CMD-SHELL, "find /tmp/alive -mmin -2 | grep -q ."]
  start_period: 2m

services:
  redis:
    image: redis:7.4-bookworm
    user: redis
    restart: unless-stopped
    command:
      [redis-server, --port, "6379", --dir, /data, --requirepass, "${REDIS_PASSWORD}", --save, "",
       --appendonly, "yes", --appendfsync, always, --maxmemory, 1gb, --maxmemory-policy, volatile-lru]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q PONG"]
      interval: 5s

  api:
    <<: *shardplan
    image: shardplan-api
    build: {context: .., dockerfile: docker/Dockerfile, target: api}
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *store
      SHARDPLAN_API_KEYS: ${SHARDPLAN_API_KEYS:?set it to name:key}
    ports: ["${SHARDPLAN_LISTEN:-127.0.0.1:8000}:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]

  worker:
    <<: *shardplan
    image: shardplan-worker-cpu
    build: {context: .., dockerfile: docker/Dockerfile, target: worker-cpu, args: [TORCH_INDEX_URL]}
    command: [worker, --jobs, "2", --alive-file, /tmp/alive]
    healthcheck: *worker-health

  gpu-worker:
    <<: *shardplan
    profiles: [gpu]
    image: shardplan-worker-cuda
    build: {context: .., dockerfile: docker/Dockerfile, target: worker-cuda}
    command: [worker, --jobs, "0", --alive-file, /tmp/alive]
    environment:
      <<: *store
      SHARDPLAN_MAX_JOB_BYTES: 64GiB
    healthcheck: *worker-health
    shm_size: 8gb
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  redis:
