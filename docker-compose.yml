# docker compose --profile cpu up --build      (or --profile gpu)
# MODEL is a hub id, or /models/NAME for a folder in ./models.

x-server: &server
  ports:
    # Set TIERSERVE_API_KEY before you publish on any other address.
    - "${PUBLISH_ADDRESS:-127.0.0.1}:${PUBLISH_PORT:-8080}:8080"
  environment:
    TIERSERVE_MODEL: ${MODEL:-}
    # The container listens on every address, so it is told which names are its own.
    TIERSERVE_ALLOWED_HOSTS: ${TIERSERVE_ALLOWED_HOSTS:-tierserve}
    TIERSERVE_API_KEY:
    TIERSERVE_MEMORY:
    TIERSERVE_TIER:
    HF_TOKEN:
  networks:
    default:
      aliases: [tierserve]
  volumes:
    - cache:/cache
    - ${MODELS_FOLDER:-./models}:/models:ro
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s

services:
  cpu:
    <<: *server
    profiles: [cpu]
    build: { context: ., target: cpu, args: [TORCH_INDEX] }

  gpu:
    <<: *server
    profiles: [gpu]
    build: { context: ., target: cuda }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

volumes:
  cache:
