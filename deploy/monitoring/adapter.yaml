# Values for prometheus-adapter's Helm chart. They hand the recorded wait to the engines' autoscaler.
rules:
  external:
    - seriesQuery: model:warmlane_interactive_wait_seconds:avg2m
      resources:
        overrides:
          namespace: {resource: namespace}
      name:
        matches: ^.*$
        as: warmlane_interactive_wait_seconds
      metricsQuery: max by (model) (<<.Series>>{<<.LabelMatchers>>})
