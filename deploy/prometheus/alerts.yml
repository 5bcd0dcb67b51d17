# Alert rules for Roundel's metrics. List this file under `rule_files` in prometheus.yml.
groups:
  - name: roundel
    rules:
      - alert: RoundelRankSilent
        expr: roundel_rank_up == 0
        # The job itself fails after ROUNDEL_PEER_TIMEOUT, which is 30 s by default.
        for: 15s
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of job {{ $labels.job_id }} on {{ $labels.host }} does not answer"
          description: It is frozen, suspended, cut off or gone.

      - alert: RoundelJobStalled
        expr: sum by (job_id) (increase(roundel_operations_total[5m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_id }} has finished no operation for 10 minutes"
          description: "`roundel status` shows what each rank is doing."

      - alert: RoundelStraggler
        expr: avg_over_time(roundel_straggler[5m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_id }} keeps waiting for rank {{ $labels.rank }} on {{ $labels.host }}"
          description: "`roundel timeline` shows where the time goes."

      - alert: RoundelJobSlower
        expr: |
          max by (job_id) (rate(roundel_steps_total[15m]))
            < 0.7 * max by (job_id) (rate(roundel_steps_total[1h] offset 15m))
          and on (job_id) roundel_ranks
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_id }} steps at under 70% of its earlier rate"
          description: "`roundel top` shows whether one rank is the cause."

      - alert: RoundelOperationsFailing
        expr: sum by (job_id) (increase(roundel_failed_operations_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Operations of job {{ $labels.job_id }} have failed"
          description: "`roundel status --dump` and `roundel report` show their errors."

      - alert: RoundelJobUnstable
        expr: |
          max by (job_id) (max_over_time(roundel_generation[30m]))
            - min by (job_id) (min_over_time(roundel_generation[30m])) >= 5
        labels: {severity: warning}
        annotations:
          summary: "Elastic job {{ $labels.job_id }} has changed its ranks {{ $value }} times in 30 minutes"
          description: The launcher's log names the hosts that come and go.
