# docker build -t foredraft:0.1.0 .
# docker build -t foredraft:0.1.0-cu12 --build-arg CUDA=12 --build-arg TORCH_INDEX=<index of CUDA 12 wheels> .
# docker build -t foredraft:0.1.0-cpu --build-arg DEVICE=cpu --build-arg TORCH_INDEX=<index of CPU wheels> .
#
# torch's wheels bring the CUDA libraries and the node brings the driver, so all images have one base.
# CUDA 13 needs NVIDIA's driver 580 or later, and CUDA 12 needs 525.
ARG DEVICE=cuda

FROM python:3.11-slim-bookworm AS base
# tini passes SIGTERM on while a model is still loading, and reaps Ray's processes.
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/*

FROM base AS build
ARG DEVICE
ARG CUDA=13
ARG TORCH_INDEX
RUN apt-get update && apt-get install -y --no-install-recommends g++ && python -m venv /opt/foredraft
ENV PATH=/opt/foredraft/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .
# torch goes first, so that no other package's range picks another build of it.
RUN pip install ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} -c constraints.txt torch
RUN test "$DEVICE" = cpu || python -c "import torch, triton; \
assert str(torch.version.cuda).startswith('$CUDA.'), f'torch {torch.__version__} is not for CUDA $CUDA: see TORCH_INDEX'"
COPY . .
RUN pip install -c constraints.txt .

FROM base AS cpu

FROM base AS cuda
# Triton compiles its launchers at run time. Without the verbs libraries NCCL ignores RDMA devices.
RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers \
 && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
RUN useradd --uid 10001 --create-home foredraft
COPY --from=build /opt/foredraft /opt/foredraft
ENV PATH=/opt/foredraft/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
EXPOSE 50051 8000
ENTRYPOINT ["tini", "--"]
CMD ["foredraft", "--help"]
