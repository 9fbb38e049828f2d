# promtool test rules alerts_test.yml
#
# One sample a minute. `stale` is what Prometheus writes when a series vanishes or a scrape fails.
# A check without `exp_alerts` expects silence. Links lack a host unless a test gives one.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a hang pages from its verdict until the target serves
    interval: 1m
    input_series:
      - series: vllm_supervisor_outage_duration_seconds{instance="a", target="chat", cause="silent-rank", verdict="hung"}
        values: _ 0 60 stale
      - series: vllm_supervisor_observing{instance="a", target="chat"}
        values: 0x5
      - series: vllm_supervisor_hold_remaining_seconds{instance="a", target="chat"}
        values: 0x5
      - series: vllm_supervisor_state{instance="a", target="chat", state="failed"}
        values: 0x5
      - series: vllm_supervisor_ready{instance="a", target="chat"}
        values: 1 0 0 1 1 1
      # Neither a namesake that is held or observed, nor a held neighbour, changes anything.
      - series: vllm_supervisor_hold_remaining_seconds{instance="b", target="chat"}
        values: 600x5
      - series: vllm_supervisor_observing{instance="b", target="chat"}
        values: 1x5
      - series: vllm_supervisor_hold_remaining_seconds{instance="a", target="embed"}
        values: 600x5
    alert_rule_test:
      - {eval_time: 0m, alertname: VllmHung}
      - eval_time: 1m
        alertname: VllmHung
        exp_alerts: &hung
          - exp_labels: {severity: page, mode: supervise, instance: a, target: chat, cause: silent-rank, verdict: hung}
            exp_annotations:
              summary: "chat on a hung: silent-rank"
              description: The supervisor restarts it if it can. Run `vllm-supervisor status --watch` to follow that. This resolves when it serves.
              runbook_url: /user/runbook.html#vllmhung
      - {eval_time: 2m, alertname: VllmHung, exp_alerts: *hung}
      - {eval_time: 2m, alertname: VllmCrashed}
      - {eval_time: 2m, alertname: VllmWrongOutput}
      - {eval_time: 2m, alertname: VllmRequestsFailing}
      - {eval_time: 2m, alertname: VllmGaveUp}
      - {eval_time: 3m, alertname: VllmHung}

  - name: a link leads to Prometheus's own address
    interval: 1m
    external_url: https://prometheus.example/prefix
    input_series: &full-disk
      - series: vllm_supervisor_state_saved{instance="a"}
        values: 0x5
    alert_rule_test:
      - eval_time: 5m
        alertname: VllmSupervisorStateNotSaved
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a}
            exp_annotations:
              summary: The supervisor on a cannot write its state
              description: It goes on from memory, and would forget remedies and budget at its restart.
              runbook_url: https://prometheus.example/prefix/user/runbook.html#vllmsupervisorstatenotsaved

  - name: an external label sends a link elsewhere
    interval: 1m
    external_url: https://prometheus.example
    external_labels: {vllm_runbook: "https://git.example/docs/runbook.md"}
    input_series: *full-disk
    alert_rule_test:
      - eval_time: 5m
        alertname: VllmSupervisorStateNotSaved
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a}
            exp_annotations:
              summary: The supervisor on a cannot write its state
              description: It goes on from memory, and would forget remedies and budget at its restart.
              runbook_url: https://git.example/docs/runbook.md#vllmsupervisorstatenotsaved

  - name: a server that answers wrongly or with errors pages, and is not said to hang
    interval: 1m
    input_series:
      - series: vllm_supervisor_outage_duration_seconds{instance="a", target="chat", cause="wrong-output", verdict="hung"}
        values: _ 0 stale
      - series: vllm_supervisor_observing{instance="a", target="chat"}
        values: 0x2
      - series: vllm_supervisor_outage_duration_seconds{instance="b", target="chat", cause="requests-failing", verdict="hung"}
        values: _ 0 stale
      - series: vllm_supervisor_observing{instance="b", target="chat"}
        values: 1x2
    alert_rule_test:
      - eval_time: 1m
        alertname: VllmWrongOutput
        exp_alerts:
          - exp_labels: {severity: page, mode: supervise, instance: a, target: chat, cause: wrong-output, verdict: hung}
            exp_annotations:
              summary: chat on a answered with NaN or nonsense
              description: The supervisor restarts it if it can. Run `vllm-supervisor status --watch` to follow that. This resolves when it serves.
              runbook_url: /user/runbook.html#vllmwrongoutput
      - eval_time: 1m
        alertname: VllmRequestsFailing
        exp_alerts:
          - exp_labels: {severity: page, mode: observe, instance: b, target: chat, cause: requests-failing, verdict: hung}
            exp_annotations:
              summary: chat on b answered requests with errors
              description: This supervisor only observes. Restart the server yourself.
              runbook_url: /user/runbook.html#vllmrequestsfailing
      - {eval_time: 1m, alertname: VllmHung}
      - {eval_time: 2m, alertname: VllmWrongOutput}
      - {eval_time: 2m, alertname: VllmRequestsFailing}

  - name: a hold keeps an outage from paging, but does not resolve its page
    interval: 1m
    input_series:
      - series: vllm_supervisor_outage_duration_seconds{instance="a", target="chat", cause="silent-rank", verdict="hung"}
        values: 0+60x3 stale
      - series: vllm_supervisor_observing{instance="a", target="chat"}
        values: 0x4
      - series: vllm_supervisor_hold_remaining_seconds{instance="a", target="chat"}
        values: 120 60 0 600 540
    alert_rule_test:
      - {eval_time: 1m, alertname: VllmHung}
      - {eval_time: 2m, alertname: VllmHung, exp_alerts: *hung}
      - {eval_time: 3m, alertname: VllmHung, exp_alerts: *hung}
      - {eval_time: 4m, alertname: VllmHung}

  - name: the supervisor's death does not resolve an outage or a giving up
    interval: 1m
    input_series:
      - series: vllm_supervisor_outage_duration_seconds{instance="a", target="chat", cause="silent-rank", verdict="hung"}
        values: 0 stale
      - series: vllm_supervisor_observing{instance="a", target="chat"}
        values: 0 stale
      - series: vllm_supervisor_state{instance="a", target="box", state="failed"}
        values: 1 stale
      - series: vllm_supervisor_ready{instance="a", target="chat"}
        values: 0 stale _x29 0
      - series: vllm_supervisor_ready{instance="a", target="box"}
        values: 0 stale _x29 0
      - series: up{instance="a"}
        values: 1 1 0x28 1 # it answers once with no targets
    alert_rule_test:
      - {eval_time: 30m, alertname: VllmHung, exp_alerts: *hung}
      - eval_time: 30m
        alertname: VllmGaveUp
        exp_alerts:
          - exp_labels: {severity: page, instance: a, target: box}
            exp_annotations:
              summary: The supervisor gave up on box on a
              description: It is down and needs you. Run `vllm-supervisor status` for advice, fix what it names, then run `vllm-supervisor reset`.
              runbook_url: /user/runbook.html#vllmgaveup
      - {eval_time: 31m, alertname: VllmHung}
      - {eval_time: 31m, alertname: VllmGaveUp}

  - name: the pages of targets that are removed resolve
    interval: 1m
    input_series:
      - series: vllm_supervisor_outage_duration_seconds{instance="a", target="chat", cause="silent-rank", verdict="hung"}
        values: 0 stale
      - series: vllm_supervisor_observing{instance="a", target="chat"}
        values: 0 stale
      - series: vllm_supervisor_state{instance="a", target="chat", state="failed"}
        values: 1 stale
      - series: vllm_supervisor_ready{instance="a", target="chat"}
        values: 0 stale
      - series: vllm_supervisor_ready{instance="a", target="embed"}
        values: 1x4
      - series: vllm_supervisor_ready{instance="b", target="chat"}
        values: 1x4
      - series: vllm_supervisor_state{instance="a", target="box", state="failed"}
        values: 1 stale
      - series: vllm_supervisor_ready{instance="a", target="box"}
        values: 0 stale
      - series: vllm_supervisor_ready{instance="b", target="box"}
        values: 1x4
      - series: up{instance="a"}
        values: 1x4
      - series: up{instance="c"}
        values: 0x4
    promql_expr_test:
      - {eval_time: 2m, expr: 'count(ALERTS{instance="a"})', exp_samples: [{value: 3}]}
    alert_rule_test:
      - {eval_time: 4m, alertname: VllmHung}
      - {eval_time: 4m, alertname: VllmGaveUp}

  - name: an observer's page says that it will not act
    interval: 1m
    input_series:
      - series: vllm_supervisor_outage_duration_seconds{instance="a", target="chat", cause="gpu-oom", verdict="failed"}
        values: _ 0 stale
      - series: vllm_supervisor_observing{instance="a", target="chat"}
        values: 1x2
    alert_rule_test:
      - eval_time: 1m
        alertname: VllmCrashed
        exp_alerts:
          - exp_labels: {severity: page, mode: observe, instance: a, target: chat, cause: gpu-oom, verdict: failed}
            exp_annotations:
              summary: "chat on a crashed: gpu-oom"
              description: This supervisor only observes. Restart the server yourself.
              runbook_url: /user/runbook.html#vllmcrashed
      - {eval_time: 1m, alertname: VllmHung}
      - {eval_time: 2m, alertname: VllmCrashed}

  - name: giving up lasts through a retry, and is forgotten by the next outage
    interval: 1m
    input_series:
      - series: vllm_supervisor_outage_duration_seconds{instance="a", target="chat", cause="gpu-oom", verdict="failed"}
        values: 0 60 120 stale 0
      - series: vllm_supervisor_state{instance="a", target="chat", state="failed"}
        values: 0 1 0 0 0
      - series: vllm_supervisor_observing{instance="a", target="chat"}
        values: 0x4
      - series: vllm_supervisor_ready{instance="a", target="chat"}
        values: 0 0 0 1 0
      # A namesake's outage is its own.
      - series: vllm_supervisor_outage_duration_seconds{instance="b", target="chat", cause="gpu-oom", verdict="failed"}
        values: 0+60x4
      - series: vllm_supervisor_observing{instance="b", target="chat"}
        values: 0x4
    alert_rule_test:
      - {eval_time: 0m, alertname: VllmGaveUp}
      - eval_time: 1m
        alertname: VllmGaveUp
        exp_alerts: &gave-up
          - exp_labels: {severity: page, instance: a, target: chat, cause: gpu-oom, verdict: failed}
            exp_annotations:
              summary: "The supervisor gave up on chat on a: gpu-oom"
              description: It is down and needs you. Run `vllm-supervisor status` for advice, fix what it names, then run `vllm-supervisor reset`.
              runbook_url: /user/runbook.html#vllmgaveup
      - {eval_time: 2m, alertname: VllmGaveUp, exp_alerts: *gave-up}
      - {eval_time: 3m, alertname: VllmGaveUp}
      - {eval_time: 4m, alertname: VllmGaveUp}

  - name: a long doubt pages until there is a verdict
    interval: 1m
    input_series:
      - series: vllm_supervisor_state{instance="a", target="chat", state="suspect"}
        values: 1x5
      - series: vllm_supervisor_state_duration_seconds{instance="a", target="chat"}
        values: 0+60x5
      # An observed target stays suspect after its verdict.
      - series: vllm_supervisor_outage_duration_seconds{instance="a", target="chat", cause="silent-rank", verdict="hung"}
        values: _x5 0
      - series: vllm_supervisor_state{instance="b", target="chat", state="suspect"}
        values: 0x5
      - series: vllm_supervisor_state{instance="b", target="chat", state="held"}
        values: 1x5
      - series: vllm_supervisor_state_duration_seconds{instance="b", target="chat"}
        values: 0+60x5
    alert_rule_test:
      - {eval_time: 3m, alertname: VllmSuspect}
      - eval_time: 4m
        alertname: VllmSuspect
        exp_alerts: &suspect
          - exp_labels: {severity: page, instance: a, target: chat}
            exp_annotations:
              summary: chat on a may be hung
              description: It has been unready for 4m 0s without a verdict. Run `vllm-supervisor status` to see what it waits for, and `restart` if you know that it is hung.
              runbook_url: /user/runbook.html#vllmsuspect
      - {eval_time: 5m, alertname: VllmSuspect}

  - name: a target that stays stopped pages, through missed scrapes, until it is started
    interval: 1m
    input_series:
      - series: vllm_supervisor_state{instance="a", target="chat", state="stopped"}
        values: 0 1x3 stale 1x5 0 1 0x3 # a new supervisor has not looked yet at 12m
      - series: vllm_supervisor_observing{instance="a", target="chat"}
        values: 0x4 stale 0x11
      - series: vllm_supervisor_ready{instance="a", target="chat"}
        values: 1 0x3 stale 0x11
      - series: vllm_supervisor_hold_remaining_seconds{instance="a", target="chat"}
        values: 0x4 stale 0x11
      # Quiet: a namesake that is replaced in time, a neighbour that is held, and one that is removed.
      - series: vllm_supervisor_state{instance="b", target="chat", state="stopped"}
        values: 0 1x8 0x7
      - series: vllm_supervisor_observing{instance="b", target="chat"}
        values: 0x17
      - series: vllm_supervisor_ready{instance="b", target="chat"}
        values: 1 0x16
      - series: vllm_supervisor_state{instance="a", target="embed", state="stopped"}
        values: 1x17
      - series: vllm_supervisor_observing{instance="a", target="embed"}
        values: 0x17
      - series: vllm_supervisor_hold_remaining_seconds{instance="a", target="embed"}
        values: 3600-60x17
      - series: vllm_supervisor_state{instance="a", target="old", state="stopped"}
        values: 1 stale
      - series: vllm_supervisor_observing{instance="a", target="old"}
        values: 0 stale
      - series: vllm_supervisor_ready{instance="a", target="old"}
        values: 0 stale
    alert_rule_test:
      - {eval_time: 10m, alertname: VllmStopped}
      - eval_time: 11m
        alertname: VllmStopped
        exp_alerts: &stopped
          - exp_labels: {severity: page, mode: supervise, instance: a, target: chat}
            exp_annotations: &stopped-text
              summary: chat on a stays stopped
              description: The supervisor will not start it. Run `vllm-supervisor status` to see why, then start it, or `hold` it if the stop is meant.
              runbook_url: /user/runbook.html#vllmstopped
      - {eval_time: 12m, alertname: VllmStopped, exp_alerts: *stopped}
      - {eval_time: 13m, alertname: VllmStopped, exp_alerts: *stopped}
      - {eval_time: 15m, alertname: VllmStopped}

  - name: a hold ends the page for a stopped target, which returns after the hold
    interval: 1m
    input_series:
      - series: vllm_supervisor_state{instance="a", target="chat", state="stopped"}
        values: 1x25
      - series: vllm_supervisor_observing{instance="a", target="chat"}
        values: 0x25
      - series: vllm_supervisor_ready{instance="a", target="chat"}
        values: 0x25
      - series: vllm_supervisor_hold_remaining_seconds{instance="a", target="chat"}
        values: 0x10 180 120 60 0x11
    alert_rule_test:
      - {eval_time: 10m, alertname: VllmStopped, exp_alerts: *stopped}
      - {eval_time: 12m, alertname: VllmStopped}
      - {eval_time: 23m, alertname: VllmStopped}
      - {eval_time: 24m, alertname: VllmStopped, exp_alerts: *stopped}

  - name: an observer pages for a stopped server, unless its crash has paged
    interval: 1m
    input_series:
      - series: vllm_supervisor_state{instance="a", target="chat", state="stopped"}
        values: 1x10
      - series: vllm_supervisor_observing{instance="a", target="chat"}
        values: 1x10
      - series: vllm_supervisor_state{instance="b", target="chat", state="stopped"}
        values: 1x10
      - series: vllm_supervisor_observing{instance="b", target="chat"}
        values: 1x10
      - series: vllm_supervisor_outage_duration_seconds{instance="b", target="chat", cause="gpu-oom", verdict="failed"}
        values: 0+60x10
    alert_rule_test:
      - eval_time: 10m
        alertname: VllmStopped
        exp_alerts:
          - exp_labels: {severity: page, mode: observe, instance: a, target: chat}
            exp_annotations: *stopped-text

  - name: a supervisor's end neither raises nor resolves the page for a stopped target
    interval: 1m
    input_series:
      - series: up{instance="a"}
        values: 1x10 0x19 1x4 # it comes back without these targets
      - series: vllm_supervisor_state{instance="a", target="chat", state="stopped"}
        values: 1x10 stale
      - series: vllm_supervisor_observing{instance="a", target="chat"}
        values: 0x10 stale
      - series: vllm_supervisor_ready{instance="a", target="chat"}
        values: 0x10 stale
      # It stops this one as it shuts down.
      - series: vllm_supervisor_state{instance="a", target="embed", state="stopped"}
        values: 0x9 1 stale
      - series: vllm_supervisor_observing{instance="a", target="embed"}
        values: 0x10 stale
      - series: vllm_supervisor_ready{instance="a", target="embed"}
        values: 1x9 0 stale
    alert_rule_test:
      - {eval_time: 30m, alertname: VllmStopped, exp_alerts: *stopped}
      - {eval_time: 33m, alertname: VllmStopped}

  - name: a supervisor that is down keeps the name of its only target, and one missed scrape is quiet
    interval: 1m
    input_series:
      - series: up{job="vllm-supervisor", instance="a"}
        values: 1 0 1 0x27 1
      - series: vllm_supervisor_ready{job="vllm-supervisor", instance="a", target="chat"}
        values: 1 stale 1 stale _x27 1
      - series: up{job="node", instance="a"}
        values: 0x31
    alert_rule_test:
      - {eval_time: 1m, alertname: VllmSupervisorDown}
      - {eval_time: 3m, alertname: VllmSupervisorDown}
      - eval_time: 4m
        alertname: VllmSupervisorDown
        exp_alerts: &down-with-target
          - exp_labels: {severity: page, job: vllm-supervisor, instance: a, target: chat}
            exp_annotations: &down-text
              summary: The supervisor on a is down, or keeps restarting
              description: A server that it started may be down too. Run `vllm-supervisor status`, which works without it, read the end of its output, then start it.
              runbook_url: /user/runbook.html#vllmsupervisordown
      - {eval_time: 30m, alertname: VllmSupervisorDown, exp_alerts: *down-with-target}
      - {eval_time: 30m, alertname: VllmSupervisorAbsent}
      - {eval_time: 31m, alertname: VllmSupervisorDown}

  - name: a supervisor of many targets is one alert
    interval: 1m
    input_series:
      - series: up{job="vllm-supervisor", instance="a"}
        values: 1 1 0 0
      - series: vllm_supervisor_ready{job="vllm-supervisor", instance="a", target="chat"}
        values: 1 1 stale
      - series: vllm_supervisor_ready{job="vllm-supervisor", instance="a", target="embed"}
        values: _ 1 stale
    alert_rule_test:
      - eval_time: 3m
        alertname: VllmSupervisorDown
        exp_alerts: &down
          - exp_labels: {severity: page, job: vllm-supervisor, instance: a}
            exp_annotations: *down-text

  - name: a supervisor that never answered is down
    interval: 1m
    input_series:
      - series: up{job="vllm-supervisor", instance="a"}
        values: 0 0
    alert_rule_test:
      - {eval_time: 1m, alertname: VllmSupervisorDown, exp_alerts: *down}

  - name: a supervisor that keeps dying is down, though it answers every scrape
    interval: 1m
    input_series:
      - series: up{job="vllm-supervisor", instance="a"}
        values: 1x15
      - series: vllm_supervisor_process_start_time_seconds{job="vllm-supervisor", instance="a"}
        values: 0+60x4 240x10
    alert_rule_test:
      - {eval_time: 4m, alertname: VllmSupervisorDown}
      - {eval_time: 5m, alertname: VllmSupervisorDown, exp_alerts: *down}
      - {eval_time: 15m, alertname: VllmSupervisorDown}

  - name: a stuck supervisor pages until it is down or well
    interval: 1m
    input_series:
      - series: up{job="vllm-supervisor", instance="a"}
        values: 1 1 1 0 0 1
      - series: vllm_supervisor_heartbeat_age_seconds{job="vllm-supervisor", instance="a"}
        values: 0.5 20 80 stale _ 0.5
    alert_rule_test:
      - {eval_time: 1m, alertname: VllmSupervisorStuck}
      - eval_time: 2m
        alertname: VllmSupervisorStuck
        exp_alerts: &stuck
          - exp_labels: {severity: page, job: vllm-supervisor, instance: a}
            exp_annotations:
              summary: The supervisor on a is stuck
              description: One of its loops has stood still for a minute, so it may miss a hang. Save its output, then restart it, which also restarts the servers that it started.
              runbook_url: /user/runbook.html#vllmsupervisorstuck
      - {eval_time: 4m, alertname: VllmSupervisorStuck, exp_alerts: *stuck}
      - {eval_time: 4m, alertname: VllmSupervisorDown, exp_alerts: *down}
      - {eval_time: 5m, alertname: VllmSupervisorStuck}

  - name: a job with nothing to scrape pages
    interval: 1m
    input_series:
      - series: up{job="vllm-supervisor", instance="a"}
        values: 1 stale
      - series: up{job="node", instance="a"}
        values: 1x6
    alert_rule_test:
      - {eval_time: 5m, alertname: VllmSupervisorAbsent}
      - eval_time: 6m
        alertname: VllmSupervisorAbsent
        exp_alerts:
          - exp_labels: {severity: page, job: vllm-supervisor}
            exp_annotations:
              summary: Prometheus knows of no supervisor
              description: The job vllm-supervisor has nothing to scrape, so no other alert can fire. Check its name and its service discovery on Prometheus's Targets page.
              runbook_url: /user/runbook.html#vllmsupervisorabsent

  - name: three restarts in an hour are a ticket, unless an operator asked or the target is gone
    interval: 1m
    input_series:
      - series: vllm_supervisor_restarts_total{instance="a", target="chat", reason="failure"}
        values: 0x59 1x9 2x9 0 1x79 # the supervisor itself restarts before the third
      - series: vllm_supervisor_restarts_total{instance="a", target="chat", reason="operator"}
        values: 0+1x160
      - series: vllm_supervisor_ready{instance="a", target="chat"}
        values: 1x160
      - series: vllm_supervisor_restarts_total{instance="a", target="removed", reason="failure"}
        values: 0x59 5 stale
      - series: vllm_supervisor_ready{instance="b", target="removed"}
        values: 1x160
    alert_rule_test:
      - {eval_time: 60m, alertname: VllmRestartingRepeatedly}
      - {eval_time: 80m, alertname: VllmRestartingRepeatedly}
      - eval_time: 81m
        alertname: VllmRestartingRepeatedly
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a, target: chat}
            exp_annotations:
              summary: chat on a keeps failing
              description: It needed 3 restarts in the last hour.
              runbook_url: /user/runbook.html#vllmrestartingrepeatedly
      - {eval_time: 130m, alertname: VllmRestartingRepeatedly}

  - name: a remedy that stays is a ticket, and one that is taken back is not
    interval: 1m
    input_series:
      - series: vllm_supervisor_remedy_active{instance="a", target="chat", remedy="no-p2p"}
        values: 1x9 0x30
      - series: vllm_supervisor_remedy_active{instance="a", target="chat", remedy="enforce-eager"}
        values: 0x9 1x19 stale 1 0x8
    alert_rule_test:
      - {eval_time: 9m, alertname: VllmDegraded}
      - {eval_time: 24m, alertname: VllmDegraded}
      - eval_time: 25m
        alertname: VllmDegraded
        exp_alerts: &degraded
          - exp_labels: {severity: ticket, instance: a, target: chat, remedy: enforce-eager}
            exp_annotations:
              summary: chat on a runs with enforce-eager
              description: This fallback may cost speed or features, and stays until you reset it.
              runbook_url: /user/runbook.html#vllmdegraded
      - {eval_time: 30m, alertname: VllmDegraded, exp_alerts: *degraded}
      - {eval_time: 40m, alertname: VllmDegraded}

  - name: a start of more than 20 minutes is a ticket, unless it is held
    interval: 1m
    input_series:
      - series: vllm_supervisor_startup_duration_seconds{instance="a", target="chat"}
        values: 0+60x21 0x8
      - series: vllm_supervisor_state{instance="a", target="chat", state="warming"}
        values: 1x21 0x8
      - series: vllm_supervisor_startup_duration_seconds{instance="b", target="chat"}
        values: 0+60x30
      - series: vllm_supervisor_state{instance="b", target="chat", state="starting"}
        values: 0x30
      - series: vllm_supervisor_state{instance="b", target="chat", state="held"}
        values: 1x30
      - series: vllm_supervisor_state{instance="b", target="embed", state="starting"}
        values: 1x30
    alert_rule_test:
      - {eval_time: 20m, alertname: VllmSlowStart}
      - eval_time: 21m
        alertname: VllmSlowStart
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a, target: chat}
            exp_annotations:
              summary: chat on a is slow to start
              description: It has been starting for 21m 0s and has not served yet.
              runbook_url: /user/runbook.html#vllmslowstart
      - {eval_time: 22m, alertname: VllmSlowStart}

  - name: a target that cannot even be launched is a slow start too
    interval: 1m
    input_series:
      - {series: 'vllm_supervisor_state{instance="a", target="chat", state="starting"}', values: 1x30}
      - {series: 'vllm_supervisor_state_duration_seconds{instance="a", target="chat"}', values: 0+60x30}
      - {series: 'vllm_supervisor_startup_duration_seconds{instance="a", target="chat"}', values: 0x30}
      # Quiet: a server that runs, and has no HTTP in our reach.
      - {series: 'vllm_supervisor_state{instance="b", target="chat", state="starting"}', values: 1x30}
      - {series: 'vllm_supervisor_state_duration_seconds{instance="b", target="chat"}', values: 0+60x30}
      - {series: 'vllm_supervisor_startup_duration_seconds{instance="b", target="chat"}', values: 0x30}
      - series: vllm_supervisor_last_advance_age_seconds{instance="b", target="chat", engine="0"}
        values: 0+60x30
    alert_rule_test:
      - {eval_time: 20m, alertname: VllmSlowStart}
      - eval_time: 21m
        alertname: VllmSlowStart
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a, target: chat}
            exp_annotations:
              summary: chat on a is slow to start
              description: It has been starting for 21m 0s and has not served yet.
              runbook_url: /user/runbook.html#vllmslowstart

  - name: a blind probe is one ticket through a relaunch
    interval: 1m
    input_series:
      - series: vllm_supervisor_probe_available{instance="a", target="chat", probe="stacks"}
        values: 0x19 stale _x19 1x10
      - series: vllm_supervisor_state{instance="a", target="chat", state="stopped"}
        values: 0x34 stale 0x14
      # Quiet: a machine without NVIDIA's driver, an overload, a model whose answers cannot be
      # checked, and a target that has been stopped.
      - series: vllm_supervisor_probe_available{instance="a", target="chat", probe="gpus"}
        values: 0x50
      - series: vllm_supervisor_probe_available{instance="a", target="chat", probe="canary"}
        values: 1x9 0x9 1x30
      - series: vllm_supervisor_probe_available{instance="a", target="chat", probe="answers"}
        values: 0x50
      - series: vllm_supervisor_probe_available{instance="b", target="chat", probe="stacks"}
        values: 0 stale
      - series: vllm_supervisor_state{instance="b", target="chat", state="stopped"}
        values: 0 1x49
      - series: vllm_supervisor_state{instance="b", target="chat", state="serving"}
        values: 0x50
      - series: vllm_supervisor_state{instance="b", target="embed", state="stopped"}
        values: 0x50
    alert_rule_test:
      - {eval_time: 14m, alertname: VllmProbeBlind}
      - eval_time: 15m
        alertname: VllmProbeBlind
        exp_alerts: &blind
          - exp_labels: {severity: ticket, instance: a, target: chat, probe: stacks}
            exp_annotations:
              summary: The stacks probe of chat on a is blind
              description: A hang is found later, or not at all. `vllm-supervisor status` says why.
              runbook_url: /user/runbook.html#vllmprobeblind
      - {eval_time: 35m, alertname: VllmProbeBlind, exp_alerts: *blind}
      - {eval_time: 50m, alertname: VllmProbeBlind}

  - name: each warning is a ticket that lasts through a missed scrape, and ends when it does
    interval: 1m
    input_series:
      - series: vllm_supervisor_warning{instance="a", target="chat", warning="slow"}
        values: 0 1 stale 1 0x6
      - series: vllm_supervisor_warning{instance="a", target="chat", warning="stuck-request"}
        values: 0x3 1 stale 1 0x3
      - series: vllm_supervisor_warning{instance="a", target="chat", warning="no-canary"}
        values: 0x6 1 stale 1 0
      - series: vllm_supervisor_warning{instance="a", target="chat", warning="deadly-request"}
        values: 0 1 0x8
    alert_rule_test:
      - eval_time: 1m
        alertname: VllmDeadlyRequest
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a, target: chat, warning: deadly-request}
            exp_annotations:
              summary: A client's request may be what crashes chat on a
              description: No restart cures that. `vllm-supervisor status` says what to block.
              runbook_url: /user/runbook.html#vllmdeadlyrequest
      - {eval_time: 2m, alertname: VllmDeadlyRequest}
      - {eval_time: 0m, alertname: VllmSlow}
      - eval_time: 1m
        alertname: VllmSlow
        exp_alerts: &slow
          - exp_labels: {severity: ticket, instance: a, target: chat, warning: slow}
            exp_annotations:
              summary: chat on a is far slower than it has been
              description: It is not restarted for this. `vllm-supervisor status` has the figures.
              runbook_url: /user/runbook.html#vllmslow
      - {eval_time: 2m, alertname: VllmSlow, exp_alerts: *slow}
      - {eval_time: 4m, alertname: VllmSlow}
      - {eval_time: 3m, alertname: VllmStuckRequest}
      - eval_time: 4m
        alertname: VllmStuckRequest
        exp_alerts: &stuck-request
          - exp_labels: {severity: ticket, instance: a, target: chat, warning: stuck-request}
            exp_annotations:
              summary: A request to chat on a gets no tokens
              description: The supervisor's own requests are answered, so it does not restart it.
              runbook_url: /user/runbook.html#vllmstuckrequest
      - {eval_time: 5m, alertname: VllmStuckRequest, exp_alerts: *stuck-request}
      - {eval_time: 7m, alertname: VllmStuckRequest}
      - {eval_time: 6m, alertname: VllmNoCanary}
      - eval_time: 7m
        alertname: VllmNoCanary
        exp_alerts: &no-canary
          - exp_labels: {severity: ticket, instance: a, target: chat, warning: no-canary}
            exp_annotations:
              summary: chat on a takes no canary
              description: A hang or wrong answers may go unnoticed. `vllm-supervisor status` says why.
              runbook_url: /user/runbook.html#vllmnocanary
      - {eval_time: 8m, alertname: VllmNoCanary, exp_alerts: *no-canary}
      - {eval_time: 10m, alertname: VllmNoCanary}

  - name: a refused canary is not a blind probe as well, even during a long relaunch
    interval: 1m
    input_series:
      - series: vllm_supervisor_warning{instance="a", target="chat", warning="no-canary"}
        values: 0 1x19 0x24
      - series: vllm_supervisor_probe_available{instance="a", target="chat", probe="canary"}
        values: 0x20 stale
      - series: vllm_supervisor_state{instance="a", target="chat", state="stopped"}
        values: 0x45
      # Still blind: its other probes, and the canary of a namesake whose queue is always full.
      - series: vllm_supervisor_probe_available{instance="a", target="chat", probe="stacks"}
        values: 0x20 stale
      - series: vllm_supervisor_warning{instance="b", target="chat", warning="no-canary"}
        values: 0x45
      - series: vllm_supervisor_warning{instance="b", target="chat", warning="slow"}
        values: 1 0x44
      - series: vllm_supervisor_probe_available{instance="b", target="chat", probe="canary"}
        values: 0x45
      - series: vllm_supervisor_state{instance="b", target="chat", state="stopped"}
        values: 0x45
    alert_rule_test:
      - {eval_time: 20m, alertname: VllmNoCanary, exp_alerts: *no-canary}
    promql_expr_test:
      - eval_time: 20m
        expr: &blind-probes count by (instance, probe) (ALERTS{alertname="VllmProbeBlind"})
        exp_samples: &still-blind
          - {labels: '{instance="a", probe="stacks"}', value: 1}
          - {labels: '{instance="b", probe="canary"}', value: 1}
      - {eval_time: 45m, expr: *blind-probes, exp_samples: *still-blind}

  - name: the clients' rates are per second, and 0 once they have left
    interval: 30s
    input_series:
      - series: vllm_supervisor_client_requests_total{instance="a", target="chat"}
        values: 0+60x8 0x8 # the supervisor restarts as they leave
      - series: vllm_supervisor_client_tokens_total{instance="a", target="chat"}
        values: 0+3000x8 0x8
    promql_expr_test:
      - eval_time: 4m
        expr: &requests sum by (instance, target) (target:vllm_supervisor_client_requests:rate2m)
        exp_samples: [{labels: '{instance="a", target="chat"}', value: 2}]
      - eval_time: 4m
        expr: &tokens sum by (instance, target) (target:vllm_supervisor_client_tokens:rate2m)
        exp_samples: [{labels: '{instance="a", target="chat"}', value: 100}]
      - eval_time: 6m
        expr: *requests
        exp_samples: &no-traffic [{labels: '{instance="a", target="chat"}', value: 0}]
      - {eval_time: 6m, expr: *tokens, exp_samples: *no-traffic}

  - name: a hook that fails in two ways is one ticket
    interval: 1m
    input_series:
      - series: vllm_supervisor_hook_runs_total{instance="a", target="chat", hook="chat-room", result="ok"}
        values: 0+1x70
      - series: vllm_supervisor_hook_runs_total{instance="a", target="chat", hook="chat-room", result="timed-out"}
        values: 0x4 1x65
      - series: vllm_supervisor_hook_runs_total{instance="a", target="chat", hook="chat-room", result="failed"}
        values: 0x5 1x64
    alert_rule_test:
      - {eval_time: 4m, alertname: VllmSupervisorHookFailing}
      - eval_time: 5m
        alertname: VllmSupervisorHookFailing
        exp_alerts: &hook
          - exp_labels: {severity: ticket, instance: a, target: chat, hook: chat-room}
            exp_annotations:
              summary: The hook chat-room failed for chat on a
              description: It failed, timed out or was dropped in the last hour.
              runbook_url: /user/runbook.html#vllmsupervisorhookfailing
      - {eval_time: 6m, alertname: VllmSupervisorHookFailing, exp_alerts: *hook}
      - {eval_time: 70m, alertname: VllmSupervisorHookFailing}

  - name: a service that takes no message is a ticket, and a single failure is none
    interval: 1m
    input_series:
      - series: vllm_supervisor_notifications_total{instance="a", kind="message", result="failed"}
        values: 0x9 6x70
      - series: vllm_supervisor_notifications_total{instance="a", kind="heartbeat", result="failed"}
        values: 0x9 1x70
      - series: vllm_supervisor_notifications_total{instance="a", kind="heartbeat", result="ok"}
        values: 0+1x80
    alert_rule_test:
      - {eval_time: 9m, alertname: VllmSupervisorNotificationFailing}
      - eval_time: 11m
        alertname: VllmSupervisorNotificationFailing
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a, kind: message}
            exp_annotations:
              summary: The supervisor on a cannot send a message
              description: Five attempts or more failed in the last hour. Its output says why.
              runbook_url: /user/runbook.html#vllmsupervisornotificationfailing
      - {eval_time: 75m, alertname: VllmSupervisorNotificationFailing}

  - name: a bad file is a ticket, unless it is mended at once
    interval: 1m
    input_series:
      - series: vllm_supervisor_last_reload_successful{instance="a"}
        values: 1 0 0 1 0x5 stale 1x9
    alert_rule_test:
      - {eval_time: 2m, alertname: VllmSupervisorReloadFailed}
      - {eval_time: 8m, alertname: VllmSupervisorReloadFailed}
      - eval_time: 9m
        alertname: VllmSupervisorReloadFailed
        exp_alerts: &reload
          - exp_labels: {severity: ticket, instance: a}
            exp_annotations:
              summary: The supervisor on a refused its new files
              description: It keeps the old settings, but would not start with these files.
              runbook_url: /user/runbook.html#vllmsupervisorreloadfailed
      - {eval_time: 10m, alertname: VllmSupervisorReloadFailed, exp_alerts: *reload}
      - {eval_time: 20m, alertname: VllmSupervisorReloadFailed}

  - name: a disk that stays full is a ticket
    interval: 1m
    input_series:
      - series: vllm_supervisor_state_saved{instance="a"}
        values: 1 0 0 1 0x5 stale 1x9
    alert_rule_test:
      - {eval_time: 8m, alertname: VllmSupervisorStateNotSaved}
      - eval_time: 9m
        alertname: VllmSupervisorStateNotSaved
        exp_alerts: &unsaved
          - exp_labels: {severity: ticket, instance: a}
            exp_annotations:
              summary: The supervisor on a cannot write its state
              description: It goes on from memory, and would forget remedies and budget at its restart.
              runbook_url: /user/runbook.html#vllmsupervisorstatenotsaved
      - {eval_time: 10m, alertname: VllmSupervisorStateNotSaved, exp_alerts: *unsaved}
      - {eval_time: 20m, alertname: VllmSupervisorStateNotSaved}

  - name: a neighbour's or a namesake's outage neither prolongs nor hides a target's alerts
    interval: 1m
    input_series:
      # Down all the while: a's embed, and b's chat.
      - series: vllm_supervisor_outage_duration_seconds{instance="a", target="embed", cause="gpu-oom", verdict="failed"}
        values: 0+60x4
      - series: vllm_supervisor_observing{instance="a", target="embed"}
        values: 0x4
      - series: vllm_supervisor_outage_duration_seconds{instance="b", target="chat", cause="gpu-oom", verdict="failed"}
        values: 0+60x4
      - series: vllm_supervisor_observing{instance="b", target="chat"}
        values: 0x4
      # a's chat hangs, is given up on, serves, and is then in doubt.
      - series: vllm_supervisor_outage_duration_seconds{instance="a", target="chat", cause="silent-rank", verdict="hung"}
        values: 0 60 stale
      - series: vllm_supervisor_observing{instance="a", target="chat"}
        values: 0x4
      - series: vllm_supervisor_state{instance="a", target="chat", state="failed"}
        values: 0 1 0 0 0
      - series: vllm_supervisor_state{instance="a", target="chat", state="suspect"}
        values: 0 0 0 1 1
      - series: vllm_supervisor_state_duration_seconds{instance="a", target="chat"}
        values: 0 0 0 0 240
      - series: vllm_supervisor_state_duration_seconds{instance="a", target="rerank"}
        values: 900x4
    alert_rule_test:
      - {eval_time: 0m, alertname: VllmHung, exp_alerts: *hung}
      - {eval_time: 2m, alertname: VllmHung}
      - {eval_time: 2m, alertname: VllmGaveUp}
      - {eval_time: 4m, alertname: VllmSuspect, exp_alerts: *suspect}

  - name: each target that is given up on is an alert, with or without an outage
    interval: 1m
    input_series:
      - series: vllm_supervisor_outage_duration_seconds{instance="a", target="chat", cause="gpu-oom", verdict="failed"}
        values: "0"
      - series: vllm_supervisor_observing{instance="a", target="chat"}
        values: "0"
      - series: vllm_supervisor_state{instance="a", target="chat", state="failed"}
        values: "1"
      - series: vllm_supervisor_state{instance="a", target="embed", state="failed"}
        values: "1"
      - series: vllm_supervisor_state{instance="b", target="chat", state="failed"}
        values: "1"
      - series: vllm_supervisor_state{instance="b", target="embed", state="serving"}
        values: "1"
    promql_expr_test:
      - expr: count(ALERTS{alertname="VllmGaveUp"})
        exp_samples: [{value: 3}]

  - name: each supervisor is judged alone
    interval: 1m
    input_series:
      - series: up{job="vllm-supervisor", instance="a"}
        values: 1x2
      - series: vllm_supervisor_heartbeat_age_seconds{job="vllm-supervisor", instance="a"}
        values: 80x2
      - series: vllm_supervisor_ready{job="vllm-supervisor", instance="a", target="chat"}
        values: 1x2
      - series: vllm_supervisor_ready{job="vllm-supervisor", instance="a", target="embed"}
        values: _ 1 1
      - series: up{job="vllm-supervisor", instance="b"}
        values: 0x2
      - series: up{job="vllm-supervisor", instance="c"}
        values: 1x2
      - series: vllm_supervisor_ready{job="vllm-supervisor", instance="c", target="chat"}
        values: 1x2
    promql_expr_test:
      - expr: count by (alertname, instance, target) (ALERTS)
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="VllmSupervisorStuck", instance="a"}', value: 1}
          - {labels: '{alertname="VllmSupervisorDown", instance="b"}', value: 1}
      - expr: count by (instance, target) (instance:vllm_supervisor:labels{target!=""})
        eval_time: 2m
        exp_samples: [{labels: '{instance="c", target="chat"}', value: 1}]

  - name: a group that stays incomplete pages once, from its leader
    interval: 1m
    input_series:
      - series: vllm_supervisor_node_in_contact{instance="a", target="chat", node="1"}
        values: 1 0x11 1
      - series: vllm_supervisor_node_in_contact{instance="a", target="chat", node="2"}
        values: 1x13
      - series: vllm_supervisor_node_in_contact{instance="b", target="chat", node="0"}
        values: 1 0x11 1
    alert_rule_test:
      - {eval_time: 10m, alertname: VllmNodeOutOfContact}
      - eval_time: 11m
        alertname: VllmNodeOutOfContact
        exp_alerts:
          - exp_labels: {severity: page, instance: a, target: chat, node: "1"}
            exp_annotations:
              summary: chat on a lacks its node 1
              description: Until that node's supervisor has joined, the server cannot be relaunched. Check whether that node's pod, machine or supervisor is down.
              runbook_url: /user/runbook.html#vllmnodeoutofcontact
      - {eval_time: 13m, alertname: VllmNodeOutOfContact}
