# A third metric: one pod for every 10,000 pending lines. ../kubernetes/monitoring/adapter-values.yaml defines it.
- op: add
  path: /spec/metrics/-
  value:
    type: Pods
    pods:
      metric: {name: headway_batch_pending_lines}
      target: {type: AverageValue, averageValue: "10000"}
