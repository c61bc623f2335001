# The chart narrows each job selector to its own release. docs/runbook.md has an entry for each.
groups:
  - name: instep
    rules:
      - alert: InstepDown
        # `absent` takes its labels only from a bare selector, and the alert must name its release.
        expr: |
          max by (namespace, job) (up{job=~".*instep.*"}) == 0
          or absent(up{job=~".*instep.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus can reach no instep router.
          runbook: docs/runbook.md#instepdown

      - alert: InstepNoWorkers
        expr: sum by (namespace, job, model) (instep_workers_ready{job=~".*instep.*"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker of {{ $labels.model }} is ready, so none of its requests is answered.
          runbook: docs/runbook.md#instepnoworkers

      - alert: InstepRequestsFailing
        expr: |
          sum by (namespace, job, model) (rate(instep_requests_finished_total{job=~".*instep.*", outcome="failed"}[5m]))
          / sum by (namespace, job, model) (rate(instep_requests_finished_total{job=~".*instep.*"}[5m]))
          > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of admitted requests fail."
          runbook: docs/runbook.md#insteprequestsfailing

      - alert: InstepPositionViolation
        expr: sum by (namespace, job, model) (increase(instep_position_violations_total{job=~".*instep.*"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A step or a token was at a wrong position, which is a bug in instep.
          runbook: docs/runbook.md#insteppositionviolation

      - alert: InstepOverloaded
        expr: |
          sum by (namespace, job, model) (rate(instep_requests_rejected_total{job=~".*instep.*", reason="overloaded"}[5m]))
          > 0.05 * sum by (namespace, job, model) (rate(instep_requests_finished_total{job=~".*instep.*"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than one request is turned away for every 20 that are admitted.
          runbook: docs/runbook.md#instepoverloaded

      - alert: InstepSlowQueue
        expr: max by (namespace, job, model) (instep_queue_oldest_wait_seconds{job=~".*instep.*"}) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A request has waited {{ $value | humanizeDuration }} to start.
          runbook: docs/runbook.md#instepslowqueue

      - alert: InstepCacheThrashing
        expr: |
          sum by (namespace, job, model) (rate(instep_preemptions_total{job=~".*instep.*"}[5m]))
          > 0.25 * sum by (namespace, job, model) (rate(instep_requests_finished_total{job=~".*instep.*"}[5m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Running requests keep losing their cache pages to one another.
          runbook: docs/runbook.md#instepcachethrashing

      - alert: InstepWorkersRestarting
        expr: sum by (namespace, job, model) (increase(instep_worker_restarts_total{job=~".*instep.*"}[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Workers crashed or stalled three times or more in 30 minutes.
          runbook: docs/runbook.md#instepworkersrestarting

      - alert: InstepRequestCrashesWorkers
        expr: sum by (namespace, job, model) (increase(instep_isolated_requests_total{job=~".*instep.*"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A request was on two workers as they crashed.
          runbook: docs/runbook.md#insteprequestcrashesworkers

      - alert: InstepDrafterFailing
        expr: sum by (namespace, job, model) (rate(instep_drafter_failures_total{job=~".*instep.*"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The drafter keeps failing. Answers are right, but slower.
          runbook: docs/runbook.md#instepdrafterfailing
