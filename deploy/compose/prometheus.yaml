global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [../monitoring/rules.yaml]
scrape_configs:
  - job_name: warmlane
    static_configs:
      - targets: ["warmlane:9464"]
