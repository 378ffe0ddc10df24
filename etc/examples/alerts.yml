# Prometheus rules for the file that publish.metrics-file names.
groups:
  - name: migd
    rules:
      - alert: MigLayoutFailed
        expr: migd_state{state=~"failed|degraded"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is {{ $labels.state }}: run migctl status there"
      - alert: MigDriverMissing
        expr: migd_state{state="no-driver"} == 1 unless on (instance) migd_maintenance == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has a MIG layout but no working driver"
      - alert: MigLayoutDrifted
        expr: migd_state{state="drifted"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The GPUs of {{ $labels.instance }} differ from the saved layout"
      # A host whose layout is for all GPUs stays ready when one goes, so no state shows this.
      - alert: MigGpuMissing
        expr: migd_gpus_missing > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has lost {{ $value }} of its managed GPUs: run migctl doctor there"
      - alert: MigRebootRequired
        expr: migd_reboot_required == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} needs a reboot to finish its MIG layout"
      - alert: MigJobsRolledBack
        expr: increase(migd_jobs_total{result="rolled-back"}[1h]) > 2
        labels:
          severity: warning
        annotations:
          summary: "MIG jobs keep rolling back on {{ $labels.instance }}: see migctl history"
      # A service is not up while it loads its model, so `for` has to be longer than that takes.
      - alert: MigServiceDown
        expr: migd_service_up == 0 and migd_service_wanted == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.unit }} on {{ $labels.instance }} does not serve: see its journal there"
      # Maintenance silences other alerts.
      - alert: MigMaintenanceForgotten
        expr: migd_maintenance == 1
        for: 1d
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has been in maintenance for a day: run migctl maintenance end there"
      # Time spent in --wait-idle counts too.
      - alert: MigJobStuck
        expr: time() - migd_running_job_timestamp_seconds > 30 * 60
        labels:
          severity: warning
        annotations:
          summary: "A MIG job has run on {{ $labels.instance }} for over 30 minutes: run migctl status there"
      # Each drift check reads the GPUs, so keep this limit at several times drift.interval.
      - alert: MigMetricsStale
        expr: >-
          time() - migd_read_timestamp_seconds > 30 * 60
          unless on (instance) (migd_running_job_timestamp_seconds or migd_state{state="no-driver"} == 1)
        labels:
          severity: warning
        annotations:
          summary: "migd on {{ $labels.instance }} has not read the GPUs for 30 minutes: see systemctl status migd"
      # A host that had the file within a day and has lost it, or a fleet in which no host has it.
      - alert: MigMetricsAbsent
        expr: >-
          (max_over_time(migd_reboot_required[1d]) unless migd_reboot_required) and on (job, instance) up == 1
          or absent(migd_reboot_required) unless on () max_over_time(migd_reboot_required[1d])
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "migd's metrics are missing: check publish.metrics-file and the textfile collector's folder"
