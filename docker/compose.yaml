# Headway on the CPU, with Prometheus and Grafana. compose.gpu.yaml moves it to a GPU. See docs/docker.md.
name: headway

services:
  headway:
    image: headway:cpu
    pull_policy: build
    build:
      context: ..
      args:
        DEVICE: cpu
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}"]
    env_file:
      - path: headway.env
        required: false
    ports: ["${PUBLISH_ON:-127.0.0.1}:8000:8000"]
    # Uploads pass through /tmp, which is on the container's disk. As a tmpfs it would take up to 1 GiB of memory each.
    volumes: ["cache:/cache", "data:/data"]
    stop_grace_period: 35s  # the drain takes up to 25 s, and closing connections 5 more
    restart: unless-stopped
    ulimits:
      nofile: 65536  # each waiting request holds a connection

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: docker.io/grafana/grafana:12.3.1
    environment:
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/headway.json
      # Read-only and without accounts, so there is no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      # Each of these would contact the internet.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/headway.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/headway.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/headway.json:ro
    restart: unless-stopped

volumes:
  cache:
  data:  # the store: files, batches and their results
  prometheus:
