# From the repository's root: docker build --file deploy/Dockerfile --tag warmlane:0.1.0 .

FROM python:3.11-bookworm AS build
WORKDIR /src

# A build for the builder's own CPU would crash on an older host. docs/operations.md has the choices.
ARG CPU_TARGET=portable
COPY pyproject.toml ./
COPY scripts/compile-llama scripts/llama.cmake scripts/
RUN scripts/compile-llama python wheels "$CPU_TARGET"

COPY README.md constraints.txt ./
COPY native native
COPY protos protos
COPY services services
RUN python -m venv /opt/warmlane \
    && /opt/warmlane/bin/pip install --no-cache-dir --constraint constraints.txt wheels/*.whl .


FROM python:3.11-slim-bookworm

# llama.cpp's threads are OpenMP's. Debian keeps only the newest build of a package, so a pin would rot.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group warmlane \
    && install -d -o warmlane -g warmlane /var/cache/warmlane /var/lib/warmlane
COPY --from=build /opt/warmlane /opt/warmlane

# Only these folders are written to, so the root file system may be read-only.
ENV WARMLANE_CACHE=/var/cache/warmlane
ENV XDG_STATE_HOME=/var/lib
ENV HF_HOME=/tmp/huggingface
ENV PATH=/opt/warmlane/bin:$PATH

# By number, or Kubernetes cannot tell that it is not root.
USER 10001:10001
EXPOSE 50051 8080
ENTRYPOINT ["warmlane"]
CMD ["--help"]
