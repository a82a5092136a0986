# A long queue and preemptions are no cause for alarm: that is how bulk work is meant to wait.
groups:
  - name: headway
    rules:
      - alert: HeadwayDown
        expr: up{job="headway"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} doesn't answer."

      - alert: HeadwayNotReady
        expr: headway:ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has been loading or restarting for 10 minutes."

      - alert: HeadwayEngineRestarted
        expr: increase(headway:engine_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.instance }} crashed or hung. Its log has the cause."

      - alert: HeadwayUrgentRequestsSlow
        expr: |
          histogram_quantile(0.95, sum by (model_name, le) (
            rate(headway:time_to_first_token_seconds_bucket{priority=~"<?-.+"}[5m])
          )) > 2.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of urgent requests wait more than 2.5 s for their first token."

      - alert: HeadwayTargetsMissed
        expr: |
          sum by (model_name, priority) (rate(headway:targets_total{result="missed"}[5m]))
            / sum by (model_name, priority) (rate(headway:targets_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Priority {{ $labels.priority }} misses {{ $value | humanizePercentage }} of its latency targets."

      - alert: HeadwayRefusingRequests
        expr: |
          sum by (model_name, priority, reason) (
            rate(headway:refusals_total{priority=~"0|<?-.+", reason=~"queue_.+|engine_.+"}[2m])
          ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests of priority {{ $labels.priority }} keep being refused: {{ $labels.reason }}."

      - alert: HeadwayRecomputing
        expr: |
          sum by (model_name) (rate(headway:recomputed_tokens_total[5m]))
            / sum by (model_name) (rate(vllm:prompt_tokens_total[5m]) + rate(vllm:generation_tokens_total[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Preempted requests keep losing their KV. Raise --kv-cache-memory-bytes or --swap-space."

      - alert: HeadwayStoreDown
        expr: headway:store_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can't use its store, so its batches stand still. Its log has the cause."
