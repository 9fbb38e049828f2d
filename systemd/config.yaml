# /etc/vllm-supervisor/config.yaml. After a change: systemctl reload vllm-supervisor
version: 1
listen: 127.0.0.1:9847
# A file with the URLs for messages about outages, which only the unit's user may read.
# notify: notify-urls
targets:
  # Each container with this label, as it comes and goes.
  fleet: {label: vllm-supervisor.enable=true}

  # One container, by name.
  # chat: {container: vllm}

  # A command. setpriv keeps the unit's capabilities from it, but not the group docker.
  # local:
  #   command: [setpriv, --inh-caps=-all, --ambient-caps=-all, /opt/vllm/bin/vllm, serve, MODEL]
  #   env: {CUDA_VISIBLE_DEVICES: 0}
  #   policy: patient
