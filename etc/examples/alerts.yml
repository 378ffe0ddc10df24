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
        expr: migd_state{state="no-driver"} == 1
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
