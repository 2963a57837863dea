# Prometheus alert rules for `commlens watch`. Name this file under `rule_files`.
# Only sure findings are critical. In a textfile, `directory` tells one job from another.
groups:
  - name: commlens
    rules:
      - alert: JobHangs
        expr: commlens_hung_for_good == 1
        labels: {severity: critical}
        annotations:
          summary: Ranks are held up for good. `commlens check` says by whom.

      # A long checkpoint on one rank looks the same.
      - alert: JobMayHang
        expr: commlens_hung == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Ranks have waited for ten minutes. `commlens check` says for whom.

      - alert: RanksDisagree
        expr: commlens_findings{kind="mismatch"} > 0
        labels: {severity: warning}
        annotations:
          summary: Ranks make a call differently, so the job's values may be wrong.

      - alert: RankDied
        expr: commlens_findings{kind="dead", suspected="false"} > 0
        labels: {severity: critical}
        annotations:
          summary: A rank has died. If its host has too, commlens_host_at_fault names it.

      # A file system that stalls looks the same, until it answers again.
      - alert: RankMayHaveDied
        expr: commlens_findings{kind="dead", suspected="true"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Ranks have been silent for ten minutes, or were killed in an unknown order.

      - alert: StepSlower
        expr: commlens_step_slower_ratio > 1.05 and on (job, instance, directory) commlens_job_running == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Step time is {{ $value | printf "%.2f" }} times what it did.

      - alert: SlowHost
        expr: >
          commlens_host_slowdown_cost_seconds > on (job, instance, directory) group_left 0.05 * commlens_step_seconds
          and on (job, instance, directory) commlens_job_running == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} costs each step {{ $value | humanizeDuration }}."

      # Without this, a watcher that has died would look like a healthy job.
      - alert: WatcherSilent
        expr: time() - commlens_look_timestamp_seconds > 600 or absent(commlens_look_timestamp_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: commlens watch has stopped reporting.
