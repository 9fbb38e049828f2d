# Prometheus in compose.yaml. See docs/runbook.md.
global:
  # A hang is found in seconds; the default of a minute would be most of the wait for its page.
  scrape_interval: 5s
  evaluation_interval: 5s
  external_labels:
    # Where alerts link to. Prometheus 2 needs --enable-feature=expand-external-labels for this.
    vllm_runbook: ${RUNBOOK_URL}

rule_files: [/etc/prometheus/alerts.yml]

alerting:
  alert_relabel_configs:
    - {action: labeldrop, regex: vllm_runbook} # it is in the link already
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: vllm-supervisor # the rules for a supervisor that is down know it by this name
    static_configs:
      - targets: ["supervisor:9847"]
