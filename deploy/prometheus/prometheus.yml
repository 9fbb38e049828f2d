# Prometheus in compose.yaml. See docs/runbook.md.
global:
  # A hang is found in seconds; the default of a minute would be most of the wait for its page.
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [/etc/prometheus/alerts.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: vllm-supervisor # the rules for a supervisor that is down know it by this name
    static_configs:
      - targets: ["supervisor:9847"]
