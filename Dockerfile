FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY deploy/worker-rbac.yaml deploy/
COPY src src
RUN cargo build --release --locked --no-default-features

# The program, the libraries that it links, and the public authorities for workers whose kubeconfig names none.
RUN set -eu; \
    install -D -s target/release/yardmaster /image/usr/local/bin/yardmaster; \
    for file in $(ldd target/release/yardmaster | grep -o '/[^ ]*') /etc/ssl/certs/ca-certificates.crt; do \
      install -D "$file" "/image$file"; \
    done; \
    echo 'hosts: files dns' > /image/etc/nsswitch.conf; \
    echo 'yardmaster:x:65532:65532::/:/sbin/nologin' > /image/etc/passwd

FROM scratch
COPY --from=build /image /
COPY LICENSE /usr/share/doc/yardmaster/LICENSE
# Left to itself, glibc keeps the buffers of each list and snapshot, once for every thread.
ENV MALLOC_ARENA_MAX=2 MALLOC_MMAP_THRESHOLD_=131072
USER 65532:65532
EXPOSE 8080 8443 8444
ENTRYPOINT ["/usr/local/bin/yardmaster"]
CMD ["run"]
