# For `promtool test rules`. A series has one value a minute. A check with no exp_alerts expects silence.
rule_files: [../../deploy/monitoring/rules.yaml]
tests:
  - name: one router stops answering, then the other, and then no pod is left
    interval: 1m
    input_series:
      - {series: 'up{job="warmlane", namespace="n", instance="a"}', values: 1 0x19 stale}
      - {series: 'up{job="warmlane", namespace="n", instance="b"}', values: 1x10 0x9 stale}
    alert_rule_test:
      - {alertname: WarmlaneNoRouter, eval_time: 10m}
      - alertname: WarmlaneNoRouter
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: "n"}
            exp_annotations: {summary: No router answers a scrape.}
      - alertname: WarmlaneNoRouter
        eval_time: 24m
        exp_alerts:
          - exp_labels: {severity: critical, job: warmlane}
            exp_annotations: {summary: No router answers a scrape.}

  - name: an engine restarts, and later one router loses it for good
    interval: 1m
    input_series:
      - {series: 'warmlane_model_serving_engines{model="chat", instance="a"}', values: 1 0 0 1x10}
      - {series: 'warmlane_model_serving_engines{model="chat", instance="b"}', values: 1 0 0 1 0x9}
    alert_rule_test:
      - {alertname: WarmlaneNoEngine, eval_time: 2m}
      - alertname: WarmlaneNoEngine
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, model: chat}
            exp_annotations: {summary: A router has no engine for model chat.}

  - name: callers make mistakes, and then the service does
    interval: 1m
    input_series:
      - {series: 'warmlane_tenant_requests_total{tenant="web", status="OK"}', values: 0+60x40}
      - {series: 'warmlane_tenant_requests_total{tenant="web", status="INVALID_ARGUMENT"}', values: 0+35x40}
      - {series: 'warmlane_tenant_requests_total{tenant="web", status="ABORTED"}', values: 0x19 0+5x20}
    alert_rule_test:
      - {alertname: WarmlaneRequestsFail, eval_time: 20m}
      - alertname: WarmlaneRequestsFail
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "5% of requests fail by the service's fault."}

  - name: a batch tenant queues, and then an interactive one
    interval: 1m
    input_series:
      - {series: 'warmlane_model_serving_engines{model="chat"}', values: 2x40}
      - {series: 'warmlane_tenant_oldest_wait_seconds{tenant="reports", priority="batch", model="chat"}', values: 900x40}
      - {series: 'warmlane_tenant_oldest_wait_seconds{tenant="web", priority="interactive", model="chat"}', values: _x21 8x19}
    promql_expr_test:
      - expr: model:warmlane_interactive_wait_seconds:avg2m
        eval_time: 20m
        exp_samples: [{labels: 'model:warmlane_interactive_wait_seconds:avg2m{model="chat"}', value: 0}]
    alert_rule_test:
      - {alertname: WarmlaneLongQueue, eval_time: 20m}
      - alertname: WarmlaneLongQueue
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, model: chat}
            exp_annotations: {summary: Interactive requests wait 8s for model chat.}

  - name: a few answers are slow, and then a quarter
    interval: 1m
    input_series:
      - {series: 'gen_ai_server_time_per_output_token_seconds_count{tenant="web"}', values: 0+100x50}
      - {series: 'warmlane_tenant_slo_misses_total{tenant="web"}', values: 0+5x19 100+25x30}
    alert_rule_test:
      - {alertname: WarmlaneSlowStreams, eval_time: 20m}
      - alertname: WarmlaneSlowStreams
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: web}
            exp_annotations: {summary: "25% of tenant web's answers miss its inter_token_target."}

  - name: a few requests meet a limit, and then half
    interval: 1m
    input_series:
      - {series: 'warmlane_tenant_requests_total{tenant="web", status="OK"}', values: 0+100x50}
      - {series: 'warmlane_tenant_requests_total{tenant="web", status="RESOURCE_EXHAUSTED"}', values: 0+5x19 100+100x30}
    alert_rule_test:
      - {alertname: WarmlaneTenantRefused, eval_time: 20m}
      - {alertname: WarmlaneRequestsFail, eval_time: 50m}
      - alertname: WarmlaneTenantRefused
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: web}
            exp_annotations: {summary: "50% of tenant web's requests meet a limit."}

  - name: two routers report the same rare preemptions, and then frequent ones
    interval: 1m
    input_series:
      - {series: 'warmlane_engine_preemptions_total{engine="e", model="chat", instance="a"}', values: 0+0.75x19 15+3x30}
      - {series: 'warmlane_engine_preemptions_total{engine="e", model="chat", instance="b"}', values: 0+0.75x19 15+3x30}
    alert_rule_test:
      - {alertname: WarmlaneCacheTooSmall, eval_time: 20m}
      - {alertname: WarmlaneCacheTooSmall, eval_time: 30m}
      - alertname: WarmlaneCacheTooSmall
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, model: chat}
            exp_annotations: {summary: An engine of model chat preempts more than once a minute.}

  - name: one of two routers has each trouble for three minutes, and later for good
    interval: 1m
    input_series:
      - {series: 'warmlane_router_config_problems{instance="a"}', values: 0x30}
      - {series: 'warmlane_router_config_problems{instance="b"}', values: 1x3 0x5 1x20}
      - {series: 'warmlane_router_limits_shared{instance="a"}', values: 1x30}
      - {series: 'warmlane_router_limits_shared{instance="b"}', values: 0x3 1x5 0x20}
      - {series: 'warmlane_router_warmer_connected{instance="a"}', values: 1x30}
      - {series: 'warmlane_router_warmer_connected{instance="b"}', values: 0x3 1x5 0x20}
    alert_rule_test:
      - {alertname: WarmlaneConfigNotInForce, eval_time: 3m}
      - {alertname: WarmlaneLimitsNotShared, eval_time: 3m}
      - {alertname: WarmlaneNoWarmer, eval_time: 3m}
      - alertname: WarmlaneConfigNotInForce
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: A router does not run the config in its file.}
      - alertname: WarmlaneLimitsNotShared
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A router cannot reach Valkey, so tenants can exceed their limits."}
      - alertname: WarmlaneNoWarmer
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A router cannot reach the warmer, so new engines may open cold."}

  - name: a tenant nears its budget, while the ledger fails briefly and then for good
    interval: 1m
    input_series:
      - {series: 'warmlane_tenant_budget_spent{tenant="web", budget="tokens_per_month"}', values: 0.79x10 0.8x10}
      - {series: 'warmlane_ledger_problems{instance="a"}', values: 1x3 0x5 1x10}
    alert_rule_test:
      - {alertname: WarmlaneBudgetNearlySpent, eval_time: 10m}
      - {alertname: WarmlaneLedgerFails, eval_time: 3m}
      - alertname: WarmlaneBudgetNearlySpent
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: web, budget: tokens_per_month}
            exp_annotations: {summary: Tenant web has spent 80% of its tokens_per_month.}
      - alertname: WarmlaneLedgerFails
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: A router cannot store its usage records.}
