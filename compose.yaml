# Steeple on one machine: docker compose up --build --wait --scale worker=3
# A variable with no value here is passed on from your shell. See docs/deployment.md.
name: steeple

x-environment: &environment
  STEEPLE_SCHEDULER: scheduler:50052
  STEEPLE_DRAIN_TIMEOUT: "30"
  STEEPLE_INTERNAL_TOKEN:
  STEEPLE_LOG_LEVEL:

x-healthcheck: &healthcheck
  # The images have no curl, and http.client ignores any proxy that is set for downloads.
  test:
    - CMD
    - python
    - -ISc
    - |
      import http.client, os, sys
      probe = http.client.HTTPConnection(os.environ["STEEPLE_HOST"], int(os.environ["STEEPLE_METRICS_PORT"]))
      probe.request("GET", "/ready")
      sys.exit(probe.getresponse().status != 200)
  interval: 5s
  timeout: 5s
  retries: 3
  # Neither a worker nor the gateway is ready until a model is downloaded, loaded and compiled.
  start_period: 2h

x-service: &service
  # As process 1, a service would ignore SIGTERM until its imports are done.
  init: true
  restart: unless-stopped
  # Longer than STEEPLE_DRAIN_TIMEOUT.
  stop_grace_period: 45s
  healthcheck: *healthcheck
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

x-worker-environment: &worker-environment
  <<: *environment
  HF_TOKEN:
  STEEPLE_MODEL:
  STEEPLE_REVISION:
  STEEPLE_SERVED_MODEL_NAME:
  STEEPLE_SERVED_MODEL_ALIASES:
  STEEPLE_REPLACE:
  STEEPLE_TOOL_CALL_PARSER:
  STEEPLE_REASONING_PARSER:
  STEEPLE_DTYPE:
  STEEPLE_QUANTIZATION:
  STEEPLE_KV_CACHE_DTYPE:
  STEEPLE_DRAFT_MODEL:
  STEEPLE_SPECULATE:
  STEEPLE_MAX_MODEL_LEN:
  STEEPLE_MAX_NUM_SEQS:
  STEEPLE_MAX_NUM_BATCHED_TOKENS:
  STEEPLE_NUM_KV_BLOCKS:

# Not for Spyre, whose KV cache cannot be read from the host.
x-store-environment: &store-environment
  STEEPLE_KV_STORE:
  STEEPLE_KV_STORE_PASSWORD:
  STEEPLE_KV_STORE_SIZE:
  STEEPLE_KV_STORE_TIMEOUT:

x-encoder-environment: &encoder-environment
  <<: *environment
  HF_TOKEN:
  STEEPLE_CPU_KERNELS:
  STEEPLE_QUANTIZATION: ${ENCODER_QUANTIZATION:-}

x-worker: &worker
  <<: *service
  environment: *worker-environment
  volumes: ["models:/cache"]
  networks:
    default:
      # One name for the workers of every kind, for Prometheus to look up.
      aliases: [workers]
  depends_on:
    scheduler: {condition: service_healthy}
    kv-store: {condition: service_started, required: false}

services:
  gateway:
    <<: *service
    image: steeple-gateway
    build: {context: ., target: gateway}
    command: [gateway]
    environment:
      <<: *environment
      STEEPLE_API_KEY:
      # deploy/compose/keys.yaml mounts the file. If that is forgotten, the gateway stops rather than run without it.
      STEEPLE_KEYS:
      STEEPLE_ALLOWED_ORIGINS:
    ports:
      - ${GATEWAY_ADDRESS:-127.0.0.1}:${GATEWAY_HTTP_PORT:-8000}:8000
      - ${GATEWAY_ADDRESS:-127.0.0.1}:${GATEWAY_GRPC_PORT:-50051}:50051
    # Compose stops in the reverse order, so the workers are still there while the gateway drains.
    depends_on:
      scheduler: {condition: service_healthy}
      worker: {condition: service_started}
      worker-cuda: {condition: service_started, required: false}
      worker-multi-gpu: {condition: service_started, required: false}
      worker-spyre: {condition: service_started, required: false}
      worker-prefill: {condition: service_started, required: false}
      worker-decode: {condition: service_started, required: false}
      embedder: {condition: service_started, required: false}
      reranker: {condition: service_started, required: false}

  scheduler:
    <<: *service
    image: steeple-scheduler
    build: {context: ., target: scheduler}
    command: [scheduler, --perf-log-dir=/logs]
    environment:
      <<: *environment
      STEEPLE_TARGET_ITL_MS:
      STEEPLE_MAX_BURST_MS:
    volumes: ["logs:/logs"]
    healthcheck:
      <<: *healthcheck
      start_period: 30s

  worker: &cpu-worker
    <<: *worker
    image: steeple-worker
    build:
      context: .
      target: worker
      args: [TORCH_INDEX_URL]
    command: [worker, --device=cpu]
    environment: &cpu-environment
      <<: [*worker-environment, *store-environment]
      STEEPLE_CPU_KERNELS:
      STEEPLE_START_CACHE_SIZE:
    # A worker sizes its threads and KV pool from these. Without them, every replica would claim the whole host.
    cpus: ${WORKER_CPUS:-2}
    mem_limit: ${WORKER_MEMORY:-6g}

  # Disaggregated prefill: docker compose --profile roles up --scale worker=0 --scale worker-prefill=2
  worker-prefill:
    <<: *cpu-worker
    profiles: [roles]
    image: steeple-worker-prefill
    command: [worker, --device=cpu, --role=prefill]
    environment: &role-environment
      <<: *cpu-environment
      STEEPLE_KV_STORE: ${STEEPLE_KV_STORE:-valkey://kv-store:6379}

  worker-decode:
    <<: *cpu-worker
    profiles: [roles]
    image: steeple-worker-decode
    command: [worker, --device=cpu, --role=decode]
    environment: *role-environment

  # Workers use it with STEEPLE_KV_STORE=valkey://kv-store:6379.
  kv-store:
    <<: *service
    profiles: [kv-store, roles]
    image: valkey/valkey:9.1.0
    user: "999:999"
    # The shell asks for the password, since Compose would ask for it under every profile.
    entrypoint:
      - sh
      - -c
      - exec valkey-server "$$@" --requirepass "$${REDISCLI_AUTH:?set STEEPLE_KV_STORE_PASSWORD}"
      - kv-store
    command: [--maxmemory, "${KV_STORE_MEMORY:-4gb}", --maxmemory-policy, allkeys-lru, --save, "", --appendonly, "no"]
    environment:
      # The name under which valkey-cli finds it too.
      REDISCLI_AUTH: ${STEEPLE_KV_STORE_PASSWORD:-}
    healthcheck:
      test: [CMD, valkey-cli, -e, ping]
      interval: 5s

  # A further model is a further service. These two take none of the chat model's settings.
  embedder:
    <<: *cpu-worker
    profiles: [retrieval]
    image: steeple-embedder
    environment:
      <<: *encoder-environment
      STEEPLE_MODEL: ${EMBEDDER_MODEL:-ibm-granite/granite-embedding-30m-english}

  reranker:
    <<: *cpu-worker
    profiles: [retrieval]
    image: steeple-reranker
    environment:
      <<: *encoder-environment
      STEEPLE_MODEL: ${RERANKER_MODEL:-cross-encoder/ms-marco-MiniLM-L6-v2}

  worker-cuda: &cuda-worker
    <<: *worker
    profiles: [cuda]
    image: steeple-worker-cuda
    build: {context: ., target: worker-cuda, args: [TORCH_CUDA_INDEX_URL]}
    command: [worker, --device=cuda]
    environment: &cuda-environment
      <<: [*worker-environment, *store-environment]
      STEEPLE_CUDA_KERNELS:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${WORKER_GPU:-0}"], capabilities: [gpu]}

  # One model on several GPUs, with a rank on each.
  worker-multi-gpu:
    <<: *cuda-worker
    profiles: [multi-gpu]
    image: steeple-worker-multi-gpu
    environment:
      <<: *cuda-environment
      STEEPLE_TENSOR_PARALLEL_SIZE: &num-gpus ${STEEPLE_TENSOR_PARALLEL_SIZE:-2}
      NCCL_DEBUG:
    # NCCL's ranks share pinned buffers in /dev/shm, which has 64 MB by default. It stays writable with read_only.
    shm_size: 2g
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: *num-gpus, capabilities: [gpu]}

  worker-spyre:
    <<: *worker
    profiles: [spyre]
    image: steeple-worker-spyre
    build:
      context: .
      target: worker-spyre
      args: [SPYRE_IMAGE]
    command: [worker, --device=spyre]
    environment:
      <<: *worker-environment
      STEEPLE_TENSOR_PARALLEL_SIZE:
      STEEPLE_MAX_BATCH_TKV:
      STEEPLE_COMPILE_CACHE:
      STEEPLE_REQUIRE_PRECOMPILED:
      STEEPLE_MAX_LOAD_PROCESSES:
      AIU_WORLD_SIZE: ${STEEPLE_TENSOR_PARALLEL_SIZE:-1}
      SPYRE_DEVICES:
    devices: ["/dev/vfio:/dev/vfio"]
    group_add: ["${VFIO_GROUP_ID:-0}"]
    # VFIO pins the memory that a card reads.
    ulimits: {memlock: -1}
    shm_size: 2g
    # Where IBM's set-up script and compiler write is not documented.
    read_only: false
    tmpfs: []

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./deploy/monitoring/prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./deploy/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - metrics:/prometheus
    healthcheck:
      test: [CMD, promtool, check, ready]
      interval: 10s
      start_period: 1m

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.1
    restart: unless-stopped
    # Anyone on this machine may look, and nobody can log in, so there is no default password to change.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/steeple.json
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./deploy/monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/steeple.yaml:ro
      - ./deploy/monitoring/grafana-provider.yaml:/etc/grafana/provisioning/dashboards/steeple.yaml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboards/steeple.json:ro
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 1m
    depends_on: [prometheus]

volumes:
  models:
  logs:
  metrics:
