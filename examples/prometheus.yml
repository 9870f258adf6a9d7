# Prometheus's settings in compose.yaml.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: reknit-coordinator
    static_configs:
      - targets: ["coordinator-a:7471", "coordinator-b:7471"]
  - job_name: reknit-worker
    dns_sd_configs:
      - { names: [worker], type: A, port: 7472, refresh_interval: 5s }
