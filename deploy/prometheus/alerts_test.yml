# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 5s
tests:
  - name: the rank that is stuck is named, and no rank that waits, works, or is stuck with no one waiting for it
    interval: 5s
    input_series:
      - {series: 'tracer_rank_standstill{training_job="big", host="n01", rank="0", state="waiting"}', values: _x3 1x200}
      - {series: 'tracer_rank_standstill{training_job="big", host="n02", rank="1", state="stuck"}', values: _x3 1x200}
      - {series: 'tracer_rank_standstill{training_job="saving", host="n03", rank="0", state="working"}', values: 1x200}
      - {series: 'tracer_rank_standstill{training_job="saving", host="n04", rank="1", state="waiting"}', values: 1x200}
      - {series: 'tracer_rank_standstill{training_job="localhost:1", job_host="n05", host="n05", rank="0", state="stuck"}', values: 1x200}
      - {series: 'tracer_rank_standstill{training_job="localhost:1", job_host="n06", host="n06", rank="0", state="waiting"}', values: 1x200}
    alert_rule_test:
      - {eval_time: 10s, alertname: RankHoldsUpItsJob, exp_alerts: []}
      - eval_time: 25s
        alertname: RankHoldsUpItsJob
        exp_alerts:
          - exp_labels: {training_job: big, host: n02, rank: "1", state: stuck, severity: page}
            exp_annotations:
              summary: "Rank 1 on n02 is stuck, while other ranks of job big wait. That host's agent has logged the command that says where."
      - {eval_time: 14m, alertname: RankKeepsItsJobWaiting, exp_alerts: []}
      - eval_time: 16m
        alertname: RankKeepsItsJobWaiting
        exp_alerts:
          - exp_labels: {training_job: saving, host: n03, rank: "0", state: working, severity: warning}
            exp_annotations:
              summary: "Rank 0 on n03 has been busy by itself for 15 minutes, while other ranks of job saving wait."

  - name: a finding alerts only if it names a rank, and one fault pages once
    interval: 5s
    input_series:
      - {series: 'tracer_finding{instance="n1", training_job="a", kind="hang", cause="device", rank="2"}', values: 1x200}
      - {series: 'tracer_finding{instance="n2", training_job="a", kind="hang", cause="unknown"}', values: 1x200}
      - {series: 'tracer_finding{instance="n3", training_job="b", kind="hang", cause="host", rank="0"}', values: 1x200}
      - {series: 'tracer_rank_standstill{instance="n3", training_job="b", rank="0", state="stuck"}', values: 1x200}
      - {series: 'tracer_finding{instance="n4", training_job="c", kind="straggler", cause="host", rank="5"}', values: 1x200}
    alert_rule_test:
      - eval_time: 10s
        alertname: RankAtFault
        exp_alerts:
          - exp_labels: {instance: n1, training_job: a, kind: hang, cause: device, rank: "2", severity: page}
            exp_annotations: {summary: "hang in job a: rank 2 on n1 is at fault (device)."}
      - {eval_time: 9m, alertname: RankStraggles, exp_alerts: []}
      - eval_time: 11m
        alertname: RankStraggles
        exp_alerts:
          - exp_labels: {instance: n4, training_job: c, kind: straggler, cause: host, rank: "5", severity: warning}
            exp_annotations: {summary: "Rank 5 on n4 has slowed job c for 10 minutes."}

  - name: a healthy job does not hide its namesake on another host
    interval: 1m
    input_series:
      - {series: 'tracer_last_progress_timestamp_seconds{instance="n1", training_job="localhost:1"}', values: 0x16}
      - {series: 'tracer_last_progress_timestamp_seconds{instance="n2", training_job="localhost:1"}', values: 0+60x16}
      - {series: 'tracer_job_info{instance="n1", training_job="localhost:1", job_host="n1"}', values: 1x16}
      - {series: 'tracer_job_info{instance="n2", training_job="localhost:1", job_host="n2"}', values: 1x16}
    alert_rule_test:
      - eval_time: 10m
        alertname: TrainingJobStalled
        exp_alerts:
          - exp_labels: {training_job: "localhost:1", job_host: n1, severity: page}
            exp_annotations:
              summary: "No rank of job localhost:1 makes progress. Run: tracer analyze --clickhouse URL --job localhost:1"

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
