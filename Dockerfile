# Both stages are the same Debian release, since the binary links its C library.
FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin geminga

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/geminga --shell /usr/sbin/nologin geminga \
    && install -d -o geminga -g geminga -m 700 /var/lib/geminga
COPY --from=build /src/target/release/geminga /usr/local/bin/geminga

USER 10001:10001
WORKDIR /var/lib/geminga
VOLUME /var/lib/geminga
ENV GEMINGA_BIND=0.0.0.0
EXPOSE 6650 6650/udp 6651 8080 3181
ENTRYPOINT ["geminga"]
# For clients on the same host: publish its ports on 127.0.0.1 only. Any other command has to set up authentication.
CMD ["standalone", "--data-dir", "/var/lib/geminga", "--tls-port", "6651", "--advertised-address", "127.0.0.1", \
     "--allow-unauthenticated"]
