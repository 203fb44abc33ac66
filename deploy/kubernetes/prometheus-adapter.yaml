# Values for prometheus-adapter's Helm chart. They offer the scheduler's gauges to the workers' autoscalers,
# whose selectors choose a model.
rules:
  external:
    - seriesQuery: '{__name__=~"steeple_(waiting_requests|running_requests|waiting_tokens)",namespace!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
      metricsQuery: sum(<<.Series>>{<<.LabelMatchers>>})
