# promtool test rules alerts.test.yml
# Each case has series that must fire, beside near misses that must not. Samples are a minute apart.
rule_files: [alerts.yml]

tests:
  - name: a server that stays down fires, and one lost scrape doesn't
    interval: 1m
    input_series:
      - {series: 'up{job="headway", instance="a"}', values: 1 0 0 0}
      - {series: 'up{job="headway", instance="b"}', values: 1 1 1 0}
      - {series: 'up{job="other", instance="c"}', values: 0 0 0 0}
    alert_rule_test:
      - alertname: HeadwayDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: headway, instance: a}
            exp_annotations: {summary: "a doesn't answer."}

  - name: a load that never ends fires, and a short restart doesn't
    interval: 1m
    input_series:
      - {series: 'headway:ready{instance="a"}', values: 0x11}
      - {series: 'headway:ready{instance="b"}', values: 1x8 0x2}
    alert_rule_test:
      - alertname: HeadwayNotReady
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: a has been loading or restarting for 10 minutes.}

  - name: an engine's restart fires for a while, and a counter's reset doesn't
    interval: 1m
    input_series:
      - {series: 'headway:engine_restarts_total{instance="a"}', values: 0 0 1x30}
      - {series: 'headway:engine_restarts_total{instance="b"}', values: 3 3 0x30}
    alert_rule_test:
      - alertname: HeadwayEngineRestarted
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: The engine of a crashed or hung. Its log has the cause.}
      - {alertname: HeadwayEngineRestarted, eval_time: 20m, exp_alerts: []}

  - name: slow urgent requests fire, and slow bulk ones don't
    interval: 1m
    input_series:
      - {series: 'headway:time_to_first_token_seconds_bucket{model_name="a", priority="<-10", le="2.5"}', values: 0+9x10}
      - {series: 'headway:time_to_first_token_seconds_bucket{model_name="a", priority="<-10", le="5"}', values: 0+10x10}
      - {series: 'headway:time_to_first_token_seconds_bucket{model_name="a", priority="<-10", le="+Inf"}', values: 0+10x10}
      - {series: 'headway:time_to_first_token_seconds_bucket{model_name="b", priority="-1", le="2.5"}', values: 0+10x10}
      - {series: 'headway:time_to_first_token_seconds_bucket{model_name="b", priority="-1", le="5"}', values: 0+10x10}
      - {series: 'headway:time_to_first_token_seconds_bucket{model_name="b", priority="-1", le="+Inf"}', values: 0+10x10}
      - {series: 'headway:time_to_first_token_seconds_bucket{model_name="b", priority="1", le="2.5"}', values: 0x10}
      - {series: 'headway:time_to_first_token_seconds_bucket{model_name="b", priority="1", le="5"}', values: 0+10x10}
      - {series: 'headway:time_to_first_token_seconds_bucket{model_name="b", priority="1", le="+Inf"}', values: 0+10x10}
    alert_rule_test:
      - alertname: HeadwayUrgentRequestsSlow
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: a}
            exp_annotations: {summary: Over 5% of urgent requests wait more than 2.5 s for their first token.}

  - name: a priority that misses a fifth of its targets fires, and one that misses few or is idle doesn't
    interval: 1m
    input_series:
      - {series: 'headway:targets_total{model_name="m", priority="0", result="met"}', values: 0+8x10}
      - {series: 'headway:targets_total{model_name="m", priority="0", result="missed"}', values: 0+2x10}
      - {series: 'headway:targets_total{model_name="m", priority="-1", result="met"}', values: 0+19x10}
      - {series: 'headway:targets_total{model_name="m", priority="-1", result="missed"}', values: 0+1x10}
      - {series: 'headway:targets_total{model_name="m", priority="1", result="missed"}', values: 7x10}
    alert_rule_test:
      - alertname: HeadwayTargetsMissed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m, priority: "0"}
            exp_annotations: {summary: Priority 0 misses 20% of its latency targets.}

  - name: steady refusals fire, and a burst, bulk work or a client's own errors don't
    interval: 1m
    input_series:
      - {series: 'headway:refusals_total{model_name="m", priority="0", reason="queue_full"}', values: 0+5x10}
      - {series: 'headway:refusals_total{model_name="m", priority="-1", reason="queue_full"}', values: 0x8 50 50}
      - {series: 'headway:refusals_total{model_name="m", priority="10", reason="queue_full"}', values: 0+5x10}
      - {series: 'headway:refusals_total{model_name="m", priority="0", reason="invalid_request"}', values: 0+5x10}
    alert_rule_test:
      - alertname: HeadwayRefusingRequests
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m, priority: "0", reason: queue_full}
            exp_annotations: {summary: "Requests of priority 0 keep being refused: queue_full."}

  - name: much recomputing fires, and a little doesn't
    interval: 1m
    input_series:
      - {series: 'headway:recomputed_tokens_total{model_name="a", priority="1"}', values: 0+300x15}
      - {series: 'vllm:prompt_tokens_total{model_name="a"}', values: 0+600x15}
      - {series: 'vllm:generation_tokens_total{model_name="a"}', values: 0+400x15}
      - {series: 'headway:recomputed_tokens_total{model_name="b", priority="1"}', values: 0+200x15}
      - {series: 'vllm:prompt_tokens_total{model_name="b"}', values: 0+600x15}
      - {series: 'vllm:generation_tokens_total{model_name="b"}', values: 0+400x15}
    alert_rule_test:
      - alertname: HeadwayRecomputing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: a}
            exp_annotations:
              summary: Preempted requests keep losing their KV. Raise --kv-cache-memory-bytes or --swap-space.

  - name: a store that stays down fires, and one that fails now and then doesn't
    interval: 1m
    input_series:
      - {series: 'headway:store_up{instance="a"}', values: 1 0 0 0 0}
      - {series: 'headway:store_up{instance="b"}', values: 0 0 1 0 0}
    alert_rule_test:
      - alertname: HeadwayStoreDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a can't use its store, so its batches stand still. Its log has the cause."}
