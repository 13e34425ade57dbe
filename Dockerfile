FROM rust:1.100-trixie AS build
WORKDIR /source
COPY . .
RUN cargo dist

FROM debian:trixie-slim
RUN useradd --uid 7170 --user-group --create-home --home-dir /var/lib/apportion apportion
COPY --from=build /source/target/release/apportion /usr/local/bin/
# Beneath the volume, whose own folder is not this user's.
ENV APPORTION_DIR=/var/lib/apportion/state
USER 7170
ENTRYPOINT ["apportion"]
CMD ["server", "--kubernetes"]
