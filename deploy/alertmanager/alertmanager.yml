# Alertmanager in compose.yaml: one incident is one page. See docs/runbook.md.

# start.sh turns on each commented line whose variable is set in deploy/.env, so that no secret is
# in this file. Your pager's own integration can go beside them.
receivers:
  - name: page
    # slack_configs: [{api_url: PAGE_SLACK_URL, send_resolved: true}]
    # webhook_configs: [{url: PAGE_WEBHOOK_URL, send_resolved: true}]
  - name: ticket
    # Alertmanager keeps quiet about a ticket that ends while inhibited, so close them by hand.
    # slack_configs: [{api_url: TICKET_SLACK_URL, send_resolved: false}]
    # webhook_configs: [{url: TICKET_WEBHOOK_URL, send_resolved: false}]

templates: [slack.tmpl]

route:
  receiver: ticket
  group_by: [alertname, job, instance, target]
  group_wait: 2m # for a page that would inhibit it
  group_interval: 10m
  repeat_interval: 24h
  routes:
    - matchers: [severity = page]
      receiver: page
      # Not by alertname: suspect, hung and given up are stages of one page, under one group key.
      group_by: [job, instance, target]
      # An outage that ends sooner wakes nobody. To sleep through restarts, make it outlast one.
      group_wait: 30s
      group_interval: 2m
      repeat_interval: 4h

inhibit_rules:
  # A later stage replaces an earlier one.
  - source_matchers: [alertname = VllmGaveUp]
    target_matchers: ['alertname =~ "VllmHung|VllmWrongOutput|VllmRequestsFailing|VllmCrashed"']
    equal: [job, instance, target]
  - source_matchers: [alertname = VllmSupervisorDown]
    target_matchers: [alertname = VllmSupervisorStuck]
    equal: [job, instance]

  # What comes with an outage waits for its end, and is sent then if it is still true.
  - source_matchers: &outage
      - alertname =~ "VllmHung|VllmWrongOutput|VllmRequestsFailing|VllmCrashed|VllmGaveUp|VllmSuspect|VllmStopped"
    target_matchers:
      - alertname =~ "VllmRestartingRepeatedly|VllmDegraded|VllmSlowStart|VllmProbeBlind"
    equal: [job, instance, target]
  - source_matchers: *outage
    target_matchers: ['alertname =~ "VllmSlow|VllmStuckRequest|VllmNoCanary"']
    equal: [job, instance, target]
  - source_matchers: [alertname = VllmSupervisorDown]
    target_matchers: [severity = ticket]
    equal: [job, instance]
