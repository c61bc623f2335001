# docker build -t instep .                            for CPUs
# docker build -t instep --build-arg DEVICE=cuda .    for NVIDIA GPUs

ARG DEVICE=cpu
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS wheel
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY constraints.txt .
RUN pip install --no-cache-dir -c constraints.txt scikit-build-core nanobind cmake ninja
COPY . .
RUN pip wheel --no-cache-dir --no-build-isolation --no-deps --wheel-dir /wheels .

# torch has a layer of its own, since it is most of the image and seldom changes.
FROM ${BASE} AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /opt/instep/
# That index has other versions of what torch needs, so those come later, with instep's.
RUN pip install --no-cache-dir -c /opt/instep/constraints.txt --no-deps --index-url "${TORCH_INDEX}" torch
ENV EXTRAS=otel

# torch's packages bring CUDA's libraries, and the container runtime brings the driver.
FROM ${BASE} AS cuda
# Triton compiles its launchers as it runs. Without libibverbs and its drivers, NCCL would not see
# InfiniBand or RoCE cards, and would join machines over TCP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /opt/instep/
RUN pip install --no-cache-dir -c /opt/instep/constraints.txt torch
ENV EXTRAS=gpu,otel \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
# Copied, since buildah 1.28 finds nothing in a mount of a stage that came from its cache.
COPY --from=wheel /wheels /opt/instep/
RUN pip install --no-cache-dir -c /opt/instep/constraints.txt "$(echo /opt/instep/*.whl)[${EXTRAS}]" \
    # The base image has no bytecode, and on a read-only root every start would compile it again.
    && python -m compileall -q -x 'site-packages|/tests?/' /usr/local/lib \
    && useradd --uid 65532 --user-group --no-create-home --home-dir /tmp instep \
    && install -d -o instep -g instep /models
USER 65532:65532
ENV HOME=/tmp HF_HOME=/models INSTEP_HOST=0.0.0.0
EXPOSE 8000 50051
ENTRYPOINT ["instep"]
CMD ["--help"]
