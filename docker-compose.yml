# A cluster on one machine. docs/cluster.md says what to put in .env.
name: vision

x-environment: &environment
  VISION_DATABASE_URL: postgresql://vision:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/vision
  VISION_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
  VISION_ARTIFACTS_URL: ${VISION_ARTIFACTS_URL:-/artifacts}
  # These pass through if they are set.
  VISION_CACHE_GB:
  HF_TOKEN:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:

x-vision: &vision
  build:
    context: .
    args:
      PLUGINS: ${VISION_PLUGINS:-}
      TORCH_INDEX: ${TORCH_INDEX:-}
  init: true
  environment: *environment
  volumes:
    - artifacts:/artifacts
    - home:/home/vision
    - ${VISION_DATA:?set it in .env to the folder that holds your datasets}:/data:ro
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

x-worker: &worker
  <<: *vision
  restart: unless-stopped
  shm_size: 8gb
  # Time to checkpoint and hand the run back.
  stop_grace_period: 60s
  healthcheck:
    test: [CMD-SHELL, 'vision-cli workers list | grep -q "^$$(uname -n)-"']
    interval: 60s
    timeout: 20s
    start_period: 30s

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: vision
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      POSTGRES_DB: vision
    ports:
      - ${VISION_BIND:-127.0.0.1}:5432:5432
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, vision]
      interval: 5s
      retries: 12

  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, --port, "6379", --appendonly, "yes", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    ports:
      - ${VISION_BIND:-127.0.0.1}:6379:6379
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli -p 6379 ping | grep -q PONG]
      interval: 5s
      retries: 12

  migrate:
    <<: *vision
    command: [db, upgrade]
    restart: on-failure:3
    depends_on:
      postgres:
        condition: service_healthy

  worker:
    <<: *worker
    command: [worker, --devices, cpu]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    command: [worker]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  ui:
    <<: *vision
    restart: unless-stopped
    command: [ui, --host, 0.0.0.0, --port, "8080", --allow-host, "${VISION_HOST:-localhost}"]
    environment:
      <<: *environment
      VISION_TOKEN: ${VISION_TOKEN:?set it in .env}
    ports:
      - ${VISION_BIND:-127.0.0.1}:8080:8080
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/health')"]
      interval: 30s
      start_period: 20s

volumes:
  artifacts:
  home:
  postgres:
  redis:
