global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: bandit-worker
    static_configs:
      - targets: ["worker-1:9464", "worker-2:9464"]
