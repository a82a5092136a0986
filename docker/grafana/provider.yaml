apiVersion: 1
providers:
  - name: Headway
    type: file
    options:
      path: /etc/grafana/dashboards
