# Values for prometheus-adapter's Helm chart. They expect Prometheus to label each series with `namespace` and `pod`.
rules:
  custom:
    # Capped at twice the target: the autoscaler multiplies the pods by wait / target, and a queue's wait has no bound.
    - seriesQuery: 'headway:expected_wait_seconds{namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ".*", as: headway_interactive_wait_seconds}
      metricsQuery: >-
        avg_over_time(
          clamp_max(max by (<<.GroupBy>>) (<<.Series>>{<<.LabelMatchers>>,priority="0"}), 2)[2m:15s]
        )

    # Slots that are held by priority 0 or better.
    - seriesQuery: 'headway:num_requests_running{namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ".*", as: headway_interactive_slots}
      metricsQuery: >-
        avg_over_time(
          sum by (<<.GroupBy>>) (<<.Series>>{<<.LabelMatchers>>,priority=~"0|<?-.+"})[2m:15s]
        )

    # For ../../kubernetes-batches. Every pod reports the lines of the whole store, and the autoscaler adds up the
    # pods' values. So each pod gets an equal share of the largest report.
    - seriesQuery: 'headway:batch_pending_lines{namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ".*", as: headway_batch_pending_lines}
      metricsQuery: >-
        group by (<<.GroupBy>>) (<<.Series>>{<<.LabelMatchers>>})
          * scalar(max(sum by (<<.GroupBy>>) (<<.Series>>{<<.LabelMatchers>>})))
          / scalar(count(group by (<<.GroupBy>>) (<<.Series>>{<<.LabelMatchers>>})))
