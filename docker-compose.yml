services:
  tierserve:
    build: .
    ports:
      - "127.0.0.1:8080:8080"
    environment:
      - HF_MODEL_ID
      - HF_TOKEN
      - TIERSERVE_API_KEY
    volumes:
      - cache:/home/tierserve/.cache
    stop_grace_period: 30s

volumes:
  cache:
