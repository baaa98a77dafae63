# A job is known by training_job and job_host together. The second is empty for a job that spans hosts, and keeps apart
# the jobs of different hosts that all go by 127.0.0.1:29500.
groups:
  - name: tracer-hangs
    interval: 5s
    rules:
      # No agent knows the other hosts' ranks, so this is where their views meet.
      - alert: RankHoldsUpItsJob
        expr: >
          tracer_rank_standstill{state="stuck"}
          and on (training_job, job_host) tracer_rank_standstill{state="waiting"}
        for: 5s
        labels: {severity: page}
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.host }} is stuck, while other ranks of job {{ $labels.training_job }} wait. That host's agent has logged the command that says where."

      # It may be evaluating or saving a checkpoint. Set `for` above the longest that those take.
      - alert: RankKeepsItsJobWaiting
        expr: >
          tracer_rank_standstill{state="working"}
          and on (training_job, job_host) tracer_rank_standstill{state="waiting"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.host }} has been busy by itself for 15 minutes, while other ranks of job {{ $labels.training_job }} wait."

      # A dead device, a mismatch or an exit, where the rank at fault waits too or has gone.
      - alert: RankAtFault
        expr: >
          tracer_finding{kind=~"hang|mismatch|exit", rank!=""}
          unless on (instance, training_job, rank, world) tracer_rank_standstill{state="stuck"}
        for: 5s
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.kind }} in job {{ $labels.training_job }}: rank {{ $labels.rank }} on {{ $labels.instance }} is at fault ({{ $labels.cause }})."

  - name: tracer
    rules:
      - alert: RankStraggles
        expr: tracer_finding{kind="straggler", rank!=""}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.instance }} has slowed job {{ $labels.training_job }} for 10 minutes."

      # A server that is idle looks the same, so give those jobs a route of their own.
      - alert: TrainingJobStalled
        expr: >
          time() - max by (training_job, job_host) (
            tracer_last_progress_timestamp_seconds
            * on (instance, training_job) group_left (job_host) max by (instance, training_job, job_host) (tracer_job_info{job_host!=""})
            or on (instance, training_job) tracer_last_progress_timestamp_seconds
          ) > 120
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "No rank of job {{ $labels.training_job }} makes progress. Run: tracer analyze --clickhouse URL --job {{ $labels.training_job }}"

      - record: tracer:step_slowdown:ratio
        expr: >
          quantile_over_time(0.5, tracer_step_duration_seconds[10m])
          / quantile_over_time(0.5, tracer_step_duration_seconds[30m] offset 30m)

      - alert: TrainingStepsSlower
        expr: >
          avg by (training_job, job_host) (
            tracer:step_slowdown:ratio
            * on (instance, training_job) group_left (job_host) max by (instance, training_job, job_host) (tracer_job_info{job_host!=""})
            or on (instance, training_job) tracer:step_slowdown:ratio
          ) > 1.3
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
