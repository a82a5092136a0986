# docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  headway:
    image: headway:cuda
    build:
      args:
        DEVICE: cuda
    environment:
      HEADWAY_DEVICE: cuda  # without a usable GPU, fail instead of serving from the CPU
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
