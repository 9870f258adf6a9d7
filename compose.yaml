# etcd, two coordinators, workers on the built-in job, and Prometheus.
#
#   head -c 32 /dev/urandom | base64 > token
#   docker compose up -d --build --scale worker=4
#
# The dashboard is at http://127.0.0.1:7471 and :7481, and Prometheus at http://127.0.0.1:9090.

x-reknit: &reknit
  image: ${REKNIT_IMAGE:-reknit:0.1.0}
  init: true
  read_only: true
  cap_drop: [ALL]
  secrets: [token]

x-coordinator: &coordinator
  <<: *reknit
  command: >-
    reknit coordinator --listen 0.0.0.0:7470 --http 0.0.0.0:7471 --token-file /run/secrets/token
    --etcd http://etcd:2379 --wait-for-etcd
  networks: [default, store]
  restart: unless-stopped
  depends_on: [etcd]

services:
  etcd:
    image: ${ETCD_IMAGE:-gcr.io/etcd-development/etcd:v3.5.21}
    command: >-
      etcd --data-dir /var/lib/etcd --listen-client-urls http://0.0.0.0:2379 --advertise-client-urls http://etcd:2379
      --auto-compaction-retention 1h
    volumes: [etcd:/var/lib/etcd]
    networks: [store]
    restart: unless-stopped

  coordinator-a:
    <<: *coordinator
    build: { context: ., target: cpu }
    hostname: coordinator-a
    ports: ["127.0.0.1:${DASHBOARD_A_PORT-7471}:7471"]

  coordinator-b:
    <<: *coordinator
    hostname: coordinator-b
    ports: ["127.0.0.1:${DASHBOARD_B_PORT-7481}:7471"]

  worker:
    <<: *reknit
    command: >-
      reknit worker --coordinator coordinator-a:7470,coordinator-b:7470 --token-file /run/secrets/token
      --metrics 0.0.0.0:7472 --restarts 100 --
      reknit train --data /usr/share/reknit/sample.txt --steps ${STEPS:-20000} --pace 50ms --exact
    deploy: { replicas: 3 }
    stop_grace_period: 1m
    depends_on: [coordinator-a, coordinator-b]

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    command: --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus
    volumes:
      - ./helm/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - ./examples/prometheus.yml:/etc/prometheus/prometheus.yml:ro
    ports: ["127.0.0.1:${PROMETHEUS_PORT-9090}:9090"]

networks:
  store: { internal: true }

volumes:
  etcd:

secrets:
  token:
    file: ${REKNIT_TOKEN_FILE:-./token}
