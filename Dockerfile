# docker build --target cpu -t fulmen .
# docker build --target cuda -t fulmen-cuda .

FROM rust:1.95-bookworm AS source
WORKDIR /source
COPY . .

FROM source AS build-cpu
RUN cargo install --locked --path crates/fulmen --root /installed

FROM source AS build-cuda
RUN cargo install --locked --path crates/fulmen --root /installed --features cuda

# The `devel` image, since kernels are compiled when they are first used, and need the headers.
FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS cuda
COPY --from=build-cuda /installed/bin/fulmen /usr/local/bin/
ENV HF_HOME=/cache/hub FULMEN_HOME=/cache/fulmen FULMEN_KERNEL_CACHE=/cache/kernels
WORKDIR /data
EXPOSE 8741
ENTRYPOINT ["fulmen"]

FROM debian:bookworm-slim AS cpu
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*
COPY --from=build-cpu /installed/bin/fulmen /usr/local/bin/
ENV HF_HOME=/cache/hub FULMEN_HOME=/cache/fulmen
WORKDIR /data
EXPOSE 8741
ENTRYPOINT ["fulmen"]
