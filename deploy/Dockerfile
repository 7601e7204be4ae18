# From the repository's root: docker build -f deploy/Dockerfile -t bandit-worker .
FROM python:3.11-slim-bookworm AS base
# Kernels compiled for the builder's own processor would be compiled again on any other.
ENV NUMBA_CPU_NAME=generic

FROM base AS build
COPY . /source
RUN sh /source/deploy/image/install.sh /source /opt/bandit

FROM base
COPY --from=build /opt/bandit /opt/bandit
ENV BANDIT_METRICS__HOST=0.0.0.0
USER 65532:65532
WORKDIR /tmp
EXPOSE 9464
ENTRYPOINT ["/opt/bandit/bin/start"]
CMD ["run", "/etc/bandit/bandit.toml"]
