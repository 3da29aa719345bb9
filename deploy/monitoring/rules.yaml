# docs/operations.md has a section for each alert, under its name.
groups:
  - name: warmlane
    rules:
      # What engines are scaled on. Unlike the histogram, the gauge sees a wait before it ends.
      # An idle model has a 0, since an autoscaler with no figure would never scale down.
      - record: model:warmlane_interactive_wait_seconds:avg2m
        expr: |
          max by (namespace, model) (
            avg_over_time(warmlane_tenant_oldest_wait_seconds{priority="interactive"}[2m])
          )
          or 0 * max by (namespace, model) (warmlane_model_serving_engines)

      - alert: WarmlaneNoRouter
        expr: max by (namespace) (up{job="warmlane"}) == 0 or absent(up{job="warmlane"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router answers a scrape.

      - alert: WarmlaneNoEngine
        expr: min by (namespace, model) (warmlane_model_serving_engines) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A router has no engine for model {{ $labels.model }}.

      - alert: WarmlaneRequestsFail
        expr: |
          sum by (namespace) (
            rate(warmlane_tenant_requests_total{status=~"ABORTED|INTERNAL|UNAVAILABLE"}[5m])
          )
          / sum by (namespace) (rate(warmlane_tenant_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail by the service's fault."

      - alert: WarmlaneLongQueue
        expr: model:warmlane_interactive_wait_seconds:avg2m > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Interactive requests wait {{ $value | humanizeDuration }} for model {{ $labels.model }}.

      - alert: WarmlaneSlowStreams
        expr: |
          sum by (namespace, tenant) (rate(warmlane_tenant_slo_misses_total[10m]))
          / sum by (namespace, tenant) (rate(gen_ai_server_time_per_output_token_seconds_count[10m]))
          > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of tenant {{ $labels.tenant }}'s answers miss its inter_token_target."

      - alert: WarmlaneTenantRefused
        expr: |
          sum by (namespace, tenant) (rate(warmlane_tenant_requests_total{status="RESOURCE_EXHAUSTED"}[10m]))
          / sum by (namespace, tenant) (rate(warmlane_tenant_requests_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of tenant {{ $labels.tenant }}'s requests meet a limit."

      - alert: WarmlaneCacheTooSmall
        expr: max by (namespace, model) (rate(warmlane_engine_preemptions_total[10m])) > 1 / 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An engine of model {{ $labels.model }} preempts more than once a minute.

      - alert: WarmlaneConfigNotInForce
        expr: max by (namespace) (warmlane_router_config_problems) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A router does not run the config in its file.

      - alert: WarmlaneLimitsNotShared
        expr: min by (namespace) (warmlane_router_limits_shared) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A router cannot reach Valkey, so tenants can exceed their limits.

      - alert: WarmlaneNoWarmer
        expr: min by (namespace) (warmlane_router_warmer_connected) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A router cannot reach the warmer, so new engines may open cold.

      - alert: WarmlaneBudgetNearlySpent
        expr: max by (namespace, tenant, budget) (warmlane_tenant_budget_spent) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: Tenant {{ $labels.tenant }} has spent {{ $value | humanizePercentage }} of its {{ $labels.budget }}.

      - alert: WarmlaneLedgerFails
        expr: max by (namespace) (warmlane_ledger_problems) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A router cannot store its usage records.
