groups:
  - name: vllm-supervisor
    rules:
      - alert: VllmSupervisorDown
        expr: up{job="vllm-supervisor"} == 0
        for: 1m
