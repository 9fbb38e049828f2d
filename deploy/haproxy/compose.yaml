# HAProxy before two replicas of vLLM, and one supervisor for both. See docs/failover.md.
name: vllm-failover

x-replica: &replica
  image: ${VLLM_IMAGE:-vllm/vllm-openai:latest}
  entrypoint: [vllm, serve]
  # A list, not a shell's string, so that a fallback can edit it.
  command:
    - ${MODEL:-Qwen/Qwen3-0.6B}
    - --host=0.0.0.0
  environment: [HF_TOKEN, VLLM_API_KEY]
  shm_size: 16g
  restart: unless-stopped

services:
  # Each has caches of its own, so that a damaged file cannot break both. ../compose.yaml says
  # what they hold.
  vllm-a:
    <<: *replica
    container_name: vllm-a  # as in supervisor.yaml
    volumes:
      - cache-a:/root/.cache
      - triton-a:/root/.triton
      - torchinductor-a:/tmp/torchinductor_root
      - tensorrt-llm-a:/root/.tensorrt_llm
      - tilelang-a:/root/.tilelang
      - humming-a:/root/.humming
      - cuda-a:/root/.nv
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${GPU_A:-0}"], capabilities: [gpu]}]

  vllm-b:
    <<: *replica
    container_name: vllm-b
    volumes:
      - cache-b:/root/.cache
      - triton-b:/root/.triton
      - torchinductor-b:/tmp/torchinductor_root
      - tensorrt-llm-b:/root/.tensorrt_llm
      - tilelang-b:/root/.tilelang
      - humming-b:/root/.humming
      - cuda-b:/root/.nv
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${GPU_B:-1}"], capabilities: [gpu]}]

  # docs/docker.md explains these settings.
  supervisor:
    image: vllm-supervisor
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    command: [run, --config, /etc/vllm-supervisor/supervisor.yaml]
    environment: [SUPERVISOR_NOTIFY, SUPERVISOR_HEARTBEAT]  # see docs/notifications.md
    uts: host  # so that messages name the machine, and not the container's id
    depends_on: [vllm-a, vllm-b]  # so that `down` stops the supervisor first
    ports: ["127.0.0.1:9847:9847"]
    volumes:
      - ./supervisor.yaml:/etc/vllm-supervisor/supervisor.yaml:ro
      # This is root on the host.
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      - state:/var/lib/vllm-supervisor
    pid: host
    cap_drop: [ALL]
    cap_add: [SYS_PTRACE, DAC_READ_SEARCH]
    security_opt: ["no-new-privileges:true"]
    read_only: true
    tmpfs: [/tmp]
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          # NVML only, for the GPU probe.
          devices: [{driver: nvidia, count: all, capabilities: [gpu, utility]}]

  haproxy:
    image: ${HAPROXY_IMAGE:-haproxy:3.0}
    entrypoint: [haproxy, -W, -db, -f, /usr/local/etc/haproxy/haproxy.cfg]
    environment:
      LISTEN: 0.0.0.0:8000
      STATS: 0.0.0.0:8404
      REPLICA_A: vllm-a:8000
      REPLICA_B: vllm-b:8000
      SHARED_SUPERVISOR: supervisor:9847
      FOLLOW_DNS: "1"
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8404:8404"]
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    user: "99:99"  # `haproxy` in its image
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    read_only: true
    restart: unless-stopped

volumes:
  cache-a:
  triton-a:
  torchinductor-a:
  tensorrt-llm-a:
  tilelang-a:
  humming-a:
  cuda-a:
  cache-b:
  triton-b:
  torchinductor-b:
  tensorrt-llm-b:
  tilelang-b:
  humming-b:
  cuda-b:
  state:
