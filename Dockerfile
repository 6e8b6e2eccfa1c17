# Targets: cpu (the default), cuda, sagemaker and sagemaker-cuda. docs/deployment.md has the details.

# Any Debian or Ubuntu whose python3 is 3.11 or later. CUDA's libraries come with torch, and its driver from the host.
ARG BASE=debian:bookworm-slim


FROM ${BASE} AS system
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/tierserve \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /cache tierserve \
    && install -d -m 1777 /cache
# All that is kept goes under /cache, which may be a volume, a tmpfs or read-only, and suits any user id.
# torch cannot be imported without a folder for its compiler, and by default needs to write to /tmp to find one.
ENV PATH=/opt/tierserve/bin:$PATH \
    HOME=/cache \
    XDG_CACHE_HOME=/cache \
    TORCHINDUCTOR_CACHE_DIR=/cache \
    HF_HUB_DISABLE_TELEMETRY=1 \
    TIERSERVE_HOST=0.0.0.0 \
    TIERSERVE_LOG_FORMAT=json
WORKDIR /opt/tierserve
COPY constraints.txt requirements.txt ./
EXPOSE 8080
# Healthy means ready. A first start may spend minutes on its download.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD ["python3", "-m", "server.healthcheck"]
ENTRYPOINT ["tierserve"]
CMD ["serve"]


FROM system AS wheel
COPY . /src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /src


FROM system AS cuda
# Triton compiles its launchers when they are first used.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
# CUDA torch brings the Triton that it was built with.
RUN sed -i /^triton=/d constraints.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt google-cloud-storage
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRITON_CACHE_DIR=/cache/triton
USER 10001:10001


FROM system AS cpu
# PyTorch's index of CPU builds leaves out CUDA's libraries, which take several gigabytes.
ARG TORCH_INDEX
RUN pip install --no-cache-dir --constraint constraints.txt --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt google-cloud-storage
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl
USER 10001:10001


# SageMaker needs its containers to run as root.
FROM cpu AS sagemaker
# hadolint ignore=DL3002
USER 0:0

FROM cuda AS sagemaker-cuda
# hadolint ignore=DL3002
USER 0:0


# The last stage is what a build without --target makes.
FROM cpu
