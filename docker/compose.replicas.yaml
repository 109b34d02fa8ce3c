# Two replicas behind nginx, each with a ComfyUI of its own. They share nothing but the picture folder.
# See docs/deploying.md.
name: drawthru-replicas

x-settings: &settings
  DRAWTHRU_API_KEYS: ${API_KEYS:?the keys that clients present, with commas between}
  DRAWTHRU_UPSTREAM__URL: ${UPSTREAM_URL:?the base URL of the model server}
  DRAWTHRU_UPSTREAM__API_KEY: ${UPSTREAM_API_KEY:-}

x-replica: &replica
  build: { context: .., dockerfile: docker/Dockerfile }
  extra_hosts: ["host.docker.internal:host-gateway"]
  volumes:
    - pictures:/pictures
    - ${WORKFLOWS:-./workflows}:/etc/drawthru/workflows:ro
  stop_grace_period: 90s
  restart: unless-stopped

services:
  nginx:
    image: nginx:stable-alpine
    ports: ["8190:8190"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    depends_on: [drawthru-1, drawthru-2]
    restart: unless-stopped

  drawthru-1:
    <<: *replica
    environment:
      <<: *settings
      DRAWTHRU_COMFYUI__URL: ${COMFYUI_1_URL:?the first ComfyUI}

  drawthru-2:
    <<: *replica
    environment:
      <<: *settings
      DRAWTHRU_COMFYUI__URL: ${COMFYUI_2_URL:?the second ComfyUI}

volumes:
  pictures:
