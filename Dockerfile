FROM docker.io/library/rust:1.95-bookworm AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends iptables kmod netbase nftables
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package portway
WORKDIR /image
RUN /src/hack/lib/image-root /src/target/release/portway /image \
    && cp --parents /usr/share/doc/*/copyright /image

# hack/image supplies the files from the local machine in place of this stage.
FROM scratch AS files
COPY --from=build /image /

FROM scratch
COPY --from=files / /
LABEL org.opencontainers.image.title=portway \
      org.opencontainers.image.description="A Kubernetes service proxy on IPVS and nftables"
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/portway"]
