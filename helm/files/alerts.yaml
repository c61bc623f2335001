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

      # The chart replaces the number that ends each of the next two expressions.
      - alert: InstepSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (namespace, job, model, le) (rate(instep_time_to_first_token_seconds_bucket{job=~".*instep.*"}[5m])))
          > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 waits over {{ $value | humanizeDuration }} for its first token.
          runbook: docs/runbook.md#instepslowfirsttoken

      - alert: InstepSlowTokens
        expr: |
          histogram_quantile(0.95, sum by (namespace, job, model, le) (rate(instep_time_between_tokens_seconds_bucket{job=~".*instep.*"}[5m])))
          > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One token in 20 comes over {{ $value | humanizeDuration }} after the one before.
          runbook: docs/runbook.md#instepslowtokens

      - alert: InstepMixedFingerprints
        # An upgrade may take hours. It is under way while some fingerprint is losing workers.
        expr: |
          count by (namespace, job, model) (count by (namespace, job, model, fingerprint) (instep_fingerprint_workers{job=~".*instep.*"})) > 1
          unless on (namespace, job, model) (
            max_over_time(sum by (namespace, job, model, fingerprint) (instep_fingerprint_workers{job=~".*instep.*"})[15m:1m])
            < max_over_time(sum by (namespace, job, model, fingerprint) (instep_fingerprint_workers{job=~".*instep.*"})[15m:1m] offset 15m)
          )
        for: 45m
        labels: {severity: warning}
        annotations:
          summary: Workers of {{ $labels.model }} have {{ $value }} fingerprints, so a request's answer depends on its worker.
          runbook: docs/runbook.md#instepmixedfingerprints

      - alert: InstepGpuErrors
        # `increase` misses what a series holds when it is first scraped, so the second term has that.
        expr: |
          max by (namespace, job, model, gpu) (
            increase(instep_gpu_errors_total{job=~".*instep.*", kind=~"xid|ecc_uncorrected"}[1h])
            > 0 or (
              instep_gpu_errors_total{job=~".*instep.*", kind=~"xid|ecc_uncorrected"} > 0
              unless last_over_time(instep_gpu_errors_total{job=~".*instep.*"}[1h] offset 1h)
            )
            or instep_gpu_uncorrected_ecc_errors{job=~".*instep.*"} > 0
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu }} had an Xid error, or a memory error that ECC could not correct."
          runbook: docs/runbook.md#instepgpuerrors

      - alert: InstepGpuNotResponding
        expr: max by (namespace, job, model, host, gpu) (instep_gpu_responding{job=~".*instep.*"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A GPU on {{ $labels.host }} does not answer NVML.
          runbook: docs/runbook.md#instepgpunotresponding

      - alert: InstepGpuThrottled
        # Throttling comes and goes within seconds.
        expr: |
          max by (namespace, job, model, host, gpu) (avg_over_time(instep_gpu_throttled{job=~".*instep.*", reason!="power_cap"}[5m]))
          > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A GPU on {{ $labels.host }} is slowed by heat or by its power supply.
          runbook: docs/runbook.md#instepgputhrottled
