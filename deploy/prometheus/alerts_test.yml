# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: a job is stalled only when all of its ranks are
    interval: 1m
    input_series:
      - {series: 'tracer_last_progress_timestamp_seconds{training_job="hung", rank="0"}', values: 0+60x5 300x10}
      - {series: 'tracer_last_progress_timestamp_seconds{training_job="hung", rank="1"}', values: 0+60x5 300x10}
      - {series: 'tracer_last_progress_timestamp_seconds{training_job="saving", rank="0"}', values: 0+60x16}
      - {series: 'tracer_last_progress_timestamp_seconds{training_job="saving", rank="1"}', values: 0x16}
    alert_rule_test:
      - {eval_time: 7m, alertname: TrainingJobStalled, exp_alerts: []}
      - eval_time: 10m
        alertname: TrainingJobStalled
        exp_alerts:
          - exp_labels: {training_job: hung, severity: page}
            exp_annotations:
              summary: "No rank of job hung makes progress. Run: tracer analyze --clickhouse URL --job hung"

  - name: slower steps must last
    interval: 1m
    input_series:
      - {series: 'tracer_step_duration_seconds{training_job="slow"}', values: 1x60 1.5x30}
      - {series: 'tracer_step_duration_seconds{training_job="blip"}', values: 1x70 9 9 1x20}
    alert_rule_test:
      - eval_time: 75m
        alertname: TrainingStepsSlower
        exp_alerts:
          - exp_labels: {training_job: slow, severity: warning}
            exp_annotations: {summary: "The steps of job slow take 30% longer than half an hour ago."}

  - name: the agent's own losses
    interval: 1m
    input_series:
      - {series: 'tracer_agent_lost_events_total{instance="n1"}', values: 0x5 7x30}
      - {series: 'tracer_agent_dropped_rows_total{instance="n2", table="calls"}', values: 0x5 7x30}
    alert_rule_test:
      - eval_time: 8m
        alertname: TracerLosesEvents
        exp_alerts:
          - exp_labels: {instance: n1, severity: info}
            exp_annotations: {summary: "The agent on n1 loses probe hits. Raise buffer_size."}
      - eval_time: 8m
        alertname: TracerDropsRows
        exp_alerts:
          - exp_labels: {instance: n2, severity: warning}
            exp_annotations: {summary: "The spool on n2 is full. Check ClickHouse, and the agent's log."}
      - {eval_time: 30m, alertname: TracerLosesEvents, exp_alerts: []}
