groups:
  - name: modelyard
    rules:
      - alert: ModelyardServiceUnready
        expr: modelyard_ready{$RELEASE} == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pod }} is not ready. Its log says what to fix."
      - alert: ModelyardServiceMissing
        expr: $ABSENT
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No pod of the {{ $labels.service_name }} runs."
      - alert: ModelyardStageBlocked
        expr: sum by (stage) (rate(modelyard_stage_seconds_count{$RELEASE,outcome="blocked"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.stage }} stage waits for you. `modelyard doctor` says why."
      - alert: ModelyardDriftUnrepaired
        expr: modelyard_chore_failing{$RELEASE} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.chore }} keeps failing. The log of {{ $labels.pod }} says why."
      - alert: ModelyardSubmissionsQueue
        expr: max(modelyard_slots{$RELEASE,state="waiting"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Submissions have waited an hour for a slot. Raise max_services, or deactivate models.
      - alert: ModelyardModelFailing
        expr: >-
          sum by (model) (rate(modelyard_model_requests_total{$RELEASE,outcome="failed"}[5m]))
          / sum by (model) (rate(modelyard_model_requests_total{$RELEASE}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} fail."
      # From kube-state-metrics.
      - alert: ModelyardBackupFailing
        expr: >-
          kube_cronjob_status_last_schedule_time{$CRONJOB} unless on (cronjob)
          (kube_cronjob_status_last_successful_time{$CRONJOB}
          >= on (cronjob) kube_cronjob_status_last_schedule_time{$CRONJOB})
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The last run of {{ $labels.cronjob }} has not succeeded. Its pod's log says why."
