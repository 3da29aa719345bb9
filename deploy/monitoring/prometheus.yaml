# For a Prometheus in the cluster. The rules rely on the job's name and the namespace label.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yaml]
scrape_configs:
  - job_name: warmlane
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/name=warmlane,app.kubernetes.io/component=router
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics}
      - {target_label: namespace, source_labels: [__meta_kubernetes_namespace]}
      - {target_label: instance, source_labels: [__meta_kubernetes_pod_name]}
