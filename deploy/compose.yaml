# vLLM with the supervisor as its sidecar. See docs/deploy.md.
name: vllm

services:
  vllm:
    image: ${VLLM_IMAGE:-vllm/vllm-openai:latest}
    container_name: vllm  # as in supervisor.yaml
    entrypoint: [vllm, serve]
    # A list, not a shell's string, so that a fallback can edit it.
    command:
      - ${MODEL:-Qwen/Qwen3-0.6B}
      - --host=0.0.0.0
      - --tensor-parallel-size=${TENSOR_PARALLEL_SIZE:-1}
    environment: [HF_TOKEN, VLLM_API_KEY]
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - cache:/root/.cache  # models and compiled kernels
    shm_size: 16g
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  # It shares a network with vLLM but must not join vLLM's own pid or network namespace: those end
  # whenever that container is restarted or replaced.
  supervisor:
    image: vllm-supervisor
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [run, --config, /etc/vllm-supervisor/supervisor.yaml]
    depends_on: [vllm]  # so that `down` stops the supervisor first
    ports: ["127.0.0.1:9847:9847"]
    volumes:
      - ./supervisor.yaml:/etc/vllm-supervisor/supervisor.yaml:ro
      # This is root on the host.
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      # Essential: it holds the journal of a recreate, and your original container's settings.
      - state:/var/lib/vllm-supervisor
    pid: host  # to see the ranks
    cap_drop: [ALL]
    cap_add:
      - SYS_PTRACE  # to read their stacks
      - DAC_READ_SEARCH  # to read /proc where vLLM does not run as root
    security_opt: ["no-new-privileges:true"]
    read_only: true
    tmpfs: [/tmp]
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - |
          from http.client import HTTPConnection
          connection = HTTPConnection("127.0.0.1", 9847)
          connection.request("GET", "/healthz")
          assert connection.getresponse().status == 200
      interval: 10s
      timeout: 10s
    deploy:
      resources:
        reservations:
          # NVML only, for the GPU probe.
          devices: [{driver: nvidia, count: all, capabilities: [gpu, utility]}]

volumes:
  cache:
  state:
