# See docs/docker.md. The base needs apt and Python 3.11 or newer in its packages.
# It needs no CUDA toolkit: torch's wheels bring CUDA's libraries, and the container runtime brings the driver.
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
ARG DEVICE=cuda


FROM ${BASE_IMAGE} AS base
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/headway/bin:$PATH


FROM base AS build
ARG DEBIAN_FRONTEND=noninteractive
ARG PIP_NO_CACHE_DIR=1
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
    && python3 -m venv /opt/headway

ARG DEVICE
ARG TORCH_VERSION=2.13.0
ARG TORCH_INDEX_URL=
RUN case "$DEVICE" in \
        cuda) index="$TORCH_INDEX_URL" ;; \
        cpu) index="${TORCH_INDEX_URL:-https://download.pytorch.org/whl/cpu}" ;; \
        *) echo "DEVICE must be cuda or cpu, not '$DEVICE'." >&2; exit 1 ;; \
    esac \
    && pip install ${index:+--index-url "$index"} "torch==$TORCH_VERSION"

# Dependencies and Headway are installed apart, so that a change to the source leaves the large layers as they are.
WORKDIR /source
COPY pyproject.toml ./
RUN python -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
        extras = project["optional-dependencies"]; \
        print(*project["dependencies"], *extras["otel"], *extras["postgres"], sep="\n")' \
        < pyproject.toml > requirements.txt \
    && pip install --requirement requirements.txt
COPY . ./
RUN pip install --verbose --no-deps --root /staged .


FROM base
ARG DEBIAN_FRONTEND=noninteractive
ARG DEVICE
# Triton compiles its launcher as a C extension when the server starts.
RUN if [ "$DEVICE" = cuda ]; then \
        apt-get update \
        && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
        && rm -rf /var/lib/apt/lists/*; \
    fi
COPY --from=build /opt/headway /opt/headway
COPY --from=build /staged/opt/headway /opt/headway
COPY --chmod=644 docker/check_install.py docker/healthcheck.py /opt/headway/
# Anyone may write to the volumes, so that `--user` works too.
RUN python /opt/headway/check_install.py "$DEVICE" \
    && install --directory --mode 1777 /cache /data \
    && groupadd --gid 10001 headway \
    && useradd --uid 10001 --gid headway --home-dir /cache --no-create-home --no-log-init headway

# Some Kubernetes hosts mount the driver under /usr/local/nvidia without telling the linker.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
ENV HOME=/cache \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    HEADWAY_HOST=0.0.0.0
# The store goes into /data/headway. HEADWAY_DATA_DIR would override a config file's `data-dir`, and this doesn't.
ENV XDG_STATE_HOME=/data
# A number, so that Kubernetes can tell that it isn't root.
USER 10001:10001
VOLUME /cache /data
EXPOSE 8000
# The start period allows for a large model's download, and ends at the first success.
HEALTHCHECK --interval=15s --timeout=15s --start-period=30m CMD ["python", "/opt/headway/healthcheck.py"]
# As process 1, the server would lose a signal that came before its handlers were set. tini passes each one on.
ENTRYPOINT ["tini", "-s", "--", "headway", "serve"]
