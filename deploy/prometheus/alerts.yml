# Alerts and recording rules for vllm-supervisor, for Prometheus 2.42 or later. docs/runbook.md has
# an entry for each alert.
#
# `page`: clients get no right answers, or nothing protects them. `ticket`: it can wait for the day.
# A target is known by job, instance and target, as many supervisors call theirs `vllm`.
#
# A page says what to do first, as its link may be out of a phone's reach. The external label
# `vllm_runbook` is the runbook's address. Without it, links lead to this Prometheus, which serves
# the folder `assets` if --web.user-assets names it.
groups:
  - name: vllm-supervisor
    rules:
      # vLLM's own counters include the canaries, so their rates never stay at 0. Ours are
      # absent while vLLM has no metrics, and then the rates must be too.
      - record: target:vllm_supervisor_client_requests:rate2m
        expr: rate(vllm_supervisor_client_requests_total[2m]) and vllm_supervisor_client_requests_total
      - record: target:vllm_supervisor_client_tokens:rate2m
        expr: rate(vllm_supervisor_client_tokens_total[2m]) and vllm_supervisor_client_tokens_total

      # Records that read their own last result are a memory. A supervisor's series vanish with it,
      # and its death must not be reported as the end of an outage.

      # Each target, also while its supervisor is down. One that has just started may answer before
      # it has found its containers, hence the range.
      - record: target:vllm_supervisor_ready:last
        expr: |
          last_over_time(vllm_supervisor_ready[3m])
          or (target:vllm_supervisor_ready:last and on (job, instance) up == 0)

      # Each open outage; 1 if the supervisor only observes, else 0. An operator's hold keeps a new
      # one from paging, but does not resolve one that has.
      - record: target:vllm_supervisor_outage:observing
        expr: |
          (
            0 * vllm_supervisor_outage_duration_seconds
            + on (job, instance, target) group_left vllm_supervisor_observing
            unless on (job, instance, target) vllm_supervisor_hold_remaining_seconds > 0
          ) or (
            target:vllm_supervisor_outage:observing
            and on (job, instance, target) vllm_supervisor_outage_duration_seconds
          ) or (
            target:vllm_supervisor_outage:observing
            and on (job, instance, target) target:vllm_supervisor_ready:last
            unless on (job, instance, target) vllm_supervisor_ready
          )

      # Until it serves again: a failed target is tried again and again, and that is no news.
      - record: target:vllm_supervisor_state:given_up
        expr: |
          max without (state) (vllm_supervisor_state{state="failed"} == 1)
          or (
            target:vllm_supervisor_state:given_up
            and on (job, instance, target) target:vllm_supervisor_outage:observing
          ) or (
            target:vllm_supervisor_state:given_up
            and on (job, instance, target) target:vllm_supervisor_ready:last
            unless on (job, instance, target) vllm_supervisor_ready
          )

      # Each stopped target, with the same value. A hold says that the stop is meant, and an
      # observer's outage has a page already. While the supervisor is down this lasts 3 minutes, or
      # for good if it has paged: one that shuts down is last seen with its targets stopped.
      - record: target:vllm_supervisor_stopped:observing
        expr: |
          (
            vllm_supervisor_observing
            and on (job, instance, target) vllm_supervisor_state{state="stopped"} == 1
            unless on (job, instance, target) vllm_supervisor_hold_remaining_seconds > 0
            unless on (job, instance, target) target:vllm_supervisor_outage:observing
          ) or (
            target:vllm_supervisor_stopped:observing
            and on (job, instance, target) target:vllm_supervisor_ready:last
            and on (job, instance, target) (
              last_over_time(vllm_supervisor_ready[3m])
              or ALERTS{alertname="VllmStopped", alertstate="firing"}
            )
            unless on (job, instance, target) vllm_supervisor_ready
          )

      # Each supervisor, with its target's name if it has just one. `run -- vllm serve` exits on a
      # launch that cannot work, and the name puts that on the page that is open for the outage.
      - record: instance:vllm_supervisor:labels
        expr: |
          (
            target:vllm_supervisor_ready:last
            and on (job, instance) count by (job, instance) (target:vllm_supervisor_ready:last) == 1
          )
          or on (job, instance) up{job="vllm-supervisor"}

      # These four have no `for`: a verdict has had its wait. They come before VllmGaveUp, which
      # inhibits them, so that Alertmanager hears of their end first.
      - alert: VllmHung
        expr: |
          target:vllm_supervisor_outage:observing{
            verdict="hung", cause!~"wrong-output|requests-failing"
          }
        labels: &outage-labels
          severity: page
          mode: "{{ if $value }}observe{{ else }}supervise{{ end }}"
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} hung: {{ $labels.cause }}"
          description: &outage-description >-
            {{ if $value }}This supervisor only observes. Restart the server yourself.{{ else
            }}The supervisor restarts it if it can. Run `vllm-supervisor status --watch` to follow
            that. This resolves when it serves.{{ end }}
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmhung'

      # The verdict on any server that still runs is `hung`, even if it answers at once.
      - alert: VllmWrongOutput
        expr: target:vllm_supervisor_outage:observing{verdict="hung", cause="wrong-output"}
        labels: *outage-labels
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} answered with NaN or nonsense"
          description: *outage-description
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmwrongoutput'

      - alert: VllmRequestsFailing
        expr: target:vllm_supervisor_outage:observing{verdict="hung", cause="requests-failing"}
        labels: *outage-labels
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} answered requests with errors"
          description: *outage-description
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmrequestsfailing'

      - alert: VllmCrashed
        expr: target:vllm_supervisor_outage:observing{verdict="failed"}
        labels: *outage-labels
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} crashed: {{ $labels.cause }}"
          description: *outage-description
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmcrashed'

      # The outage lends its cause. A target that cannot be supervised at all may have none.
      - alert: VllmGaveUp
        expr: |
          (
            target:vllm_supervisor_outage:observing
            and on (job, instance, target) target:vllm_supervisor_state:given_up
          )
          or on (job, instance, target) target:vllm_supervisor_state:given_up
        labels: {severity: page}
        annotations:
          summary: >-
            The supervisor gave up on {{ $labels.target }} on {{ $labels.instance
            }}{{ with $labels.cause }}: {{ . }}{{ end }}
          description: >-
            It is down and needs you. Run `vllm-supervisor status` for advice, fix what it names,
            then run `vllm-supervisor reset`.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmgaveup'

      # By default a doubt ends in a verdict within 2 minutes. A crawl takes nearly 4, so it pages
      # here first.
      - alert: VllmSuspect
        expr: |
          vllm_supervisor_state_duration_seconds > 180
          and on (job, instance, target) vllm_supervisor_state{state="suspect"} == 1
          unless on (job, instance, target) vllm_supervisor_outage_duration_seconds
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} may be hung"
          description: >-
            It has been unready for {{ $value | humanizeDuration }} without a verdict. Run
            `vllm-supervisor status` to see what it waits for, and `restart` if you know that it is
            hung.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmsuspect'

      # A page, as clients get no answers and nothing will start it. The wait is for whoever is
      # replacing a container. A supervisor that restarts says `starting` until it has looked.
      - alert: VllmStopped
        expr: target:vllm_supervisor_stopped:observing
        for: 10m
        keep_firing_for: 1m
        labels: *outage-labels
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} stays stopped"
          description: >-
            The supervisor will not start it. Run `vllm-supervisor status` to see why, then start
            it, or `hold` it if the stop is meant.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmstopped'

      # One that keeps dying may never be down for 30 s at a stretch.
      - alert: VllmSupervisorDown
        expr: |
          instance:vllm_supervisor:labels and on (job, instance) (
            up == 0 or changes(vllm_supervisor_process_start_time_seconds[10m]) >= 4
          )
        for: 30s
        labels: {severity: page}
        annotations:
          summary: The supervisor on {{ $labels.instance }} is down, or keeps restarting
          description: >-
            A server that it started may be down too. Run `vllm-supervisor status`, which works
            without it, read the end of its output, then start it.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmsupervisordown'

      # The last value stands for a while, so that this lasts until VllmSupervisorDown takes over.
      - alert: VllmSupervisorStuck
        expr: |
          instance:vllm_supervisor:labels
          and on (job, instance) last_over_time(vllm_supervisor_heartbeat_age_seconds[3m]) > 60
        labels: {severity: page}
        annotations:
          summary: The supervisor on {{ $labels.instance }} is stuck
          description: >-
            One of its loops has stood still for a minute, so it may miss a hang. Save its output,
            then restart it, which also restarts the servers that it started.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmsupervisorstuck'

      # Long enough for a pod to be scheduled. A dead supervisor has its own, quicker alert.
      - alert: VllmNodeOutOfContact
        expr: vllm_supervisor_node_in_contact{node!="0"} == 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: >-
            {{ $labels.target }} on {{ $labels.instance }} lacks its node {{ $labels.node }}
          description: >-
            Until that node's supervisor has joined, the server cannot be relaunched. Check whether
            that node's pod, machine or supervisor is down.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmnodeoutofcontact'

      - alert: VllmSupervisorAbsent
        expr: absent(up{job="vllm-supervisor"})
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Prometheus knows of no supervisor
          description: >-
            The job vllm-supervisor has nothing to scrape, so no other alert can fire. Check its
            name and its service discovery on Prometheus's Targets page.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmsupervisorabsent'

      # A warning has had its wait in the policy. Its last value bridges a missed scrape, whereas
      # `keep_firing_for` would outlast a restart that cures it, and send a ticket afterwards.
      - alert: VllmSlow
        expr: last_over_time(vllm_supervisor_warning{warning="slow"}[3m]) == 1
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} is far slower than it has been"
          description: It is not restarted for this. `vllm-supervisor status` has the figures.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmslow'

      - alert: VllmStuckRequest
        expr: last_over_time(vllm_supervisor_warning{warning="stuck-request"}[3m]) == 1
        labels: {severity: ticket}
        annotations:
          summary: A request to {{ $labels.target }} on {{ $labels.instance }} gets no tokens
          description: The supervisor's own requests are answered, so it does not restart it.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmstuckrequest'

      - alert: VllmNoCanary
        expr: last_over_time(vllm_supervisor_warning{warning="no-canary"}[3m]) == 1
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} takes no canary"
          description: A hang or wrong answers may go unnoticed. `vllm-supervisor status` says why.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmnocanary'

      - alert: VllmDeadlyRequest
        expr: last_over_time(vllm_supervisor_warning{warning="deadly-request"}[3m]) == 1
        labels: {severity: ticket}
        annotations:
          summary: A client's request may be what crashes {{ $labels.target }} on {{ $labels.instance }}
          description: No restart cures that. `vllm-supervisor status` says what to block.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmdeadlyrequest'

      # Below, `keep_firing_for` keeps a missed scrape from starting `for`, and a ticket, anew.

      - alert: VllmRestartingRepeatedly
        expr: |
          sum without (reason) (increase(vllm_supervisor_restarts_total{reason="failure"}[1h])) >= 3
          and on (job, instance, target) vllm_supervisor_ready
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} keeps failing"
          description: It needed {{ $value | printf "%.0f" }} restarts in the last hour.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmrestartingrepeatedly'

      # Longer than a remedy's usual probation, so that rungs that are only tried stay quiet.
      - alert: VllmDegraded
        expr: vllm_supervisor_remedy_active == 1
        for: 15m
        keep_firing_for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} runs with {{ $labels.remedy }}"
          description: This fallback may cost speed or features, and stays until you reset it.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmdegraded'

      # The second is for a target that has no launch, as Docker or its launcher is out of reach.
      - alert: VllmSlowStart
        expr: |
          (
            vllm_supervisor_startup_duration_seconds > 20 * 60
            or (
              vllm_supervisor_state_duration_seconds > 20 * 60
              and vllm_supervisor_startup_duration_seconds == 0
              unless on (job, instance, target) vllm_supervisor_last_advance_age_seconds
            )
          )
          and on (job, instance, target) vllm_supervisor_state{state=~"starting|warming"} == 1
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} is slow to start"
          description: It has been starting for {{ $value | humanizeDuration }} and has not served yet.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmslowstart'

      # A probe has no series from a relaunch until it is tried, so its last result stands. No
      # deadline depends on `gpus`, and many healthy models lack `answers`. A refused canary is left
      # to VllmNoCanary, for as long as that result can stand.
      - alert: VllmProbeBlind
        expr: |
          last_over_time(vllm_supervisor_probe_available{probe!~"gpus|answers"}[1h]) == 0
          and on (job, instance, target) vllm_supervisor_state{state="stopped"} == 0
          unless on (job, instance, target, probe) label_replace(
            max_over_time(vllm_supervisor_warning{warning="no-canary"}[1h]) == 1,
            "probe", "canary", "", ""
          )
        for: 15m
        keep_firing_for: 5m
        labels: {severity: ticket}
        annotations:
          summary: >-
            The {{ $labels.probe }} probe of {{ $labels.target }} on {{ $labels.instance }} is blind
          description: A hang is found later, or not at all. `vllm-supervisor status` says why.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmprobeblind'

      - alert: VllmSupervisorHookFailing
        expr: sum without (result) (increase(vllm_supervisor_hook_runs_total{result!="ok"}[1h])) > 0
        labels: {severity: ticket}
        annotations:
          summary: >-
            The hook {{ $labels.hook }} failed for {{ $labels.target }} on {{ $labels.instance }}
          description: It failed, timed out or was dropped in the last hour.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmsupervisorhookfailing'

      # A single failure is tried again and does no harm.
      - alert: VllmSupervisorNotificationFailing
        expr: sum without (result) (increase(vllm_supervisor_notifications_total{result="failed"}[1h])) >= 5
        labels: {severity: ticket}
        annotations:
          summary: The supervisor on {{ $labels.instance }} cannot send a {{ $labels.kind }}
          description: Five attempts or more failed in the last hour. Its output says why.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmsupervisornotificationfailing'

      # Whoever sent the signal gets a few minutes to mend the file.
      - alert: VllmSupervisorReloadFailed
        expr: vllm_supervisor_last_reload_successful == 0
        for: 5m
        keep_firing_for: 5m
        labels: {severity: ticket}
        annotations:
          summary: The supervisor on {{ $labels.instance }} refused its new files
          description: It keeps the old settings, but would not start with these files.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmsupervisorreloadfailed'

      - alert: VllmSupervisorStateNotSaved
        expr: vllm_supervisor_state_saved == 0
        for: 5m
        keep_firing_for: 5m
        labels: {severity: ticket}
        annotations:
          summary: The supervisor on {{ $labels.instance }} cannot write its state
          description: It goes on from memory, and would forget remedies and budget at its restart.
          runbook_url: '{{ or $externalLabels.vllm_runbook (print $externalURL "/user/runbook.html") }}#vllmsupervisorstatenotsaved'
