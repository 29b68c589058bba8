# modelyard on one host. Keep both secrets in deploy/.env, which compose reads:
#   printf 'NATS_TOKEN=%s\nADMIN_KEY=%s\n' $(openssl rand -hex 24) $(openssl rand -hex 24) > deploy/.env
#   docker compose -f deploy/compose.yaml up --build --detach
#
# The services share a container, because on one host each model is a process on loopback
# that the deployer starts, the manager watches and the deleter ends.
name: modelyard

services:
  nats:
    image: nats:2.10.27-alpine
    command: [--config, /etc/nats/modelyard.conf]
    environment:
      NATS_TOKEN: '"${NATS_TOKEN:?Put NATS_TOKEN into deploy/.env}"'
    volumes:
      - ./helm/modelyard/files/nats.conf:/etc/nats/modelyard.conf:ro
      - bus:/data
    restart: unless-stopped

  modelyard:
    image: modelyard:0.2.0-torch
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: torch
    command: [up]
    init: true
    environment:
      MODELYARD_NATS_URL: nats://nats:4222
      MODELYARD_NATS_MONITOR_URL: http://nats:8222
      MODELYARD_NATS_TOKEN: ${NATS_TOKEN}
      MODELYARD_ADMIN_KEY: ${ADMIN_KEY:?Put ADMIN_KEY into deploy/.env}
      MODELYARD_GATEWAY_HOST: 0.0.0.0
      MODELYARD_GATEWAY_PORT: "8080"
      MODELYARD_MAX_SERVICES: ${MAX_SERVICES:-4}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - data:/data
    # With the NVIDIA Container Toolkit, add: gpus: all
    depends_on: [nats]
    stop_grace_period: 40s
    restart: unless-stopped

volumes:
  bus:
  data:
