# UNTESTED: this image has never been built. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t blockdraft .
#   docker run -p 127.0.0.1:8080:8080 -v blockdraft-cache:/cache blockdraft
#
# Add `--gpus all` for a card: the program needs only the host's driver.

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package blockdraft-cli

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 1000 /cache
COPY --from=build /source/target/release/blockdraft /usr/local/bin/
ENV HF_HOME=/cache CUDA_CACHE_PATH=/cache/cuda NVIDIA_DRIVER_CAPABILITIES=compute
USER 1000
EXPOSE 8080
ENTRYPOINT ["blockdraft", "serve", "--host", "0.0.0.0"]
