# Open WebUI, drawthru and llama-swap, sharing one GPU with the ComfyUI that runs on this machine.
# See docs/deploying.md.
name: drawthru

services:
  open-webui:
    image: ghcr.io/open-webui/open-webui:main
    ports: ["127.0.0.1:3000:8080"]
    environment:
      OPENAI_API_BASE_URL: http://drawthru:8190/v1
      ENABLE_OLLAMA_API: "false"
    volumes: ["open-webui:/app/backend/data"]
    depends_on:
      drawthru: { condition: service_healthy }
    restart: unless-stopped

  drawthru:
    build: { context: .., dockerfile: docker/Dockerfile }
    # Published on loopback alone, which is what makes anonymous use safe.
    ports: ["127.0.0.1:8190:8190"]
    environment:
      DRAWTHRU_ALLOW_ANONYMOUS: "true"
      DRAWTHRU_UPSTREAM__URL: http://llama-swap:8080
      DRAWTHRU_COMFYUI__URL: ${COMFYUI_URL:-http://host.docker.internal:8188}
      DRAWTHRU_GPU__SHARE: "true"
    extra_hosts: ["host.docker.internal:host-gateway"]
    volumes:
      - pictures:/pictures
      - ${WORKFLOWS:-./workflows}:/etc/drawthru/workflows:ro
    stop_grace_period: 90s
    restart: unless-stopped

  llama-swap:
    image: ghcr.io/mostlygeek/llama-swap:unified-cuda
    volumes:
      - ${LLAMA_SWAP_CONFIG:-./llama-swap.yaml}:/etc/llama-swap/config/config.yaml:ro
      - ${MODELS:-./models}:/models:ro
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
    restart: unless-stopped

volumes:
  open-webui:
  pictures:
