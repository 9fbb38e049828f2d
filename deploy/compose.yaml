# vLLM with the supervisor as its sidecar. See docs/docker.md.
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
      - cache:/root/.cache  # models, and what vLLM and FlashInfer compile
      # The other compilers' own folders. Variables that led them into /root/.cache would stop an
      # image that does not run as root.
      - triton:/root/.triton
      - torchinductor:/tmp/torchinductor_root
      - tensorrt-llm:/root/.tensorrt_llm
      - tilelang:/root/.tilelang
      - humming:/root/.humming
      - cuda:/root/.nv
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
    environment: [SUPERVISOR_NOTIFY, SUPERVISOR_HEARTBEAT]  # see docs/notifications.md
    uts: host  # so that messages name the machine, and not the container's id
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

  # These three start with `--profile monitoring`. The first two have no authentication.
  prometheus:
    profiles: [monitoring]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v2.53.5}
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.external-url=http://127.0.0.1:9090  # for the links in alerts
      - --web.user-assets=/etc/prometheus/assets  # the runbook, also while the supervisor is down
      - --enable-feature=expand-external-labels
    environment: [RUNBOOK_URL]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      # Folders, because a file that is mounted alone misses the edits of most editors.
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  alertmanager:
    profiles: [monitoring]
    image: ${ALERTMANAGER_IMAGE:-prom/alertmanager:v0.28.1}
    entrypoint: [sh, /etc/alertmanager/start.sh, alertmanager]
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.external-url=http://127.0.0.1:9093
      - --cluster.listen-address=  # it has no peers
    environment: [PAGE_SLACK_URL, PAGE_WEBHOOK_URL, TICKET_SLACK_URL, TICKET_WEBHOOK_URL]
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./alertmanager:/etc/alertmanager:ro
      - alertmanager:/alertmanager
    tmpfs: [/tmp]  # for the configuration with the URLs in it
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: ${GRAFANA_IMAGE:-grafana/grafana:11.6.5}
    # Without a password Grafana would take `admin`. Compose's own check for a missing variable
    # would also stop those who do not use this profile.
    entrypoint:
      - sh
      - -c
      - ': "$${GF_SECURITY_ADMIN_PASSWORD:?set GRAFANA_PASSWORD in deploy/.env}"; exec /run.sh'
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/vllm-supervisor.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

volumes:
  cache:
  triton:
  torchinductor:
  tensorrt-llm:
  tilelang:
  humming:
  cuda:
  state:
  prometheus:
  alertmanager:
  grafana:
