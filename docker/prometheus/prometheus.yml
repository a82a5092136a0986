global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: headway
    static_configs:
      - targets: ["headway:8000"]
