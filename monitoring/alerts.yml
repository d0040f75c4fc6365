# Rules over what `diagnose analyze --follow --export-port N` serves. Add this file to Prometheus's rule_files.
groups:
  - name: batchscope
    rules:
      - alert: LlmEngineStalled
        expr: max by (job, instance, replica) (batchscope_finding{cause="engine_stalled"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.replica }} holds requests, and nothing advances"
          description: Find where its processes wait, with py-spy, and restart it.

      # The replica that stands out may change, so it is not a label here.
      - alert: LlmReplicasUneven
        expr: max by (job, instance) (batchscope_finding{cause="replica_imbalance", confidence!="possible"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: One replica is slower or busier than its like
          description: The dashboard names it, and diagnose analyze gives the fix and its gain.

      - alert: LlmLimitBinds
        expr: >-
          max by (job, instance, cause, knob) (batchscope_finding{confidence!="possible",
          cause!~"healthy|undetermined|compute_saturated|engine_stalled|replica_imbalance"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.cause }} holds throughput back{{ with $labels.knob }}: see {{ . }}{{ end }}"
          description: diagnose analyze gives the fix and its gain.

      - alert: LlmDevicesFull
        expr: max by (job, instance) (batchscope_finding{cause="compute_saturated", confidence!="possible"})
        for: 30m
        labels:
          severity: info
        annotations:
          summary: The devices are full, and no setting will help much
          description: diagnose plan --measured prices more replicas, or another card.

      - alert: BatchscopeSourceDown
        expr: batchscope_source_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.source }} cannot be read, so it is not diagnosed"

      - alert: BatchscopeWatchStopped
        expr: >-
          time() - batchscope_last_diagnosis_timestamp_seconds > 600
          or absent(batchscope_last_diagnosis_timestamp_seconds)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: No diagnosis is being made, so the other alerts cannot fire
