# From the repository's root: docker build -f docker/Dockerfile -t drawthru .
ARG BUILDER=rust:1.95-bookworm

FROM ${BUILDER} AS build
WORKDIR /src
COPY . .
# Naming the target keeps the static linking away from build scripts and macros.
RUN target="$(rustc --print host-tuple)" \
 && RUSTFLAGS="-C target-feature=+crt-static" cargo build --release --locked --target "$target" \
 && mkdir -p /out/pictures \
 && cp "target/$target/release/drawthru" /out/

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /out/drawthru /drawthru
COPY --from=build --chown=65532:65532 /out/pictures /pictures
# The config file and the workflows folder, both optional, go in /etc/drawthru.
ENV XDG_CONFIG_HOME=/etc \
    DRAWTHRU_LISTEN=0.0.0.0:8190 \
    DRAWTHRU_PICTURES__DIR=/pictures
USER 65532:65532
VOLUME /pictures
EXPOSE 8190
HEALTHCHECK --interval=15s --start-period=5s CMD ["/drawthru", "health"]
ENTRYPOINT ["/drawthru"]
