groups:
  - name: tracer
    rules:
      # A server that is idle looks the same, so give those jobs a route of their own.
      - alert: TrainingJobStalled
        expr: time() - max by (training_job) (tracer_last_progress_timestamp_seconds) > 120
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "No rank of job {{ $labels.training_job }} makes progress. Run: tracer analyze --clickhouse URL --job {{ $labels.training_job }}"

      - alert: TrainingStepsSlower
        expr: >
          avg by (training_job) (quantile_over_time(0.5, tracer_step_duration_seconds[10m]))
          > 1.3 * avg by (training_job) (quantile_over_time(0.5, tracer_step_duration_seconds[30m] offset 30m))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The steps of job {{ $labels.training_job }} take 30% longer than half an hour ago."

      - alert: TracerLosesEvents
        expr: increase(tracer_agent_lost_events_total[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: "The agent on {{ $labels.instance }} loses probe hits. Raise buffer_size."

      - alert: TracerDropsRows
        expr: sum by (instance) (increase(tracer_agent_dropped_rows_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The spool on {{ $labels.instance }} is full. Check ClickHouse, and the agent's log."
