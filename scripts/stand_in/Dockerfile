# What the Dockerfile relies on in the official image, with PyPI's vLLM: a system Python with pip
# and uv, nvcc (from vLLM's dependencies) with a host compiler, and the entry point. It has no
# DeepEP. It adds the CPU extension, so that it can serve without a GPU. build.sh builds it.
ARG OS_IMAGE
FROM ${OS_IMAGE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates g++ libnuma1 python3 python3-dev python3-pip python3-venv \
    && rm -rf /var/lib/apt/lists/* /usr/lib/python3*/EXTERNALLY-MANAGED

ARG VLLM_VERSION
COPY requirements /tmp/requirements
COPY install.sh /tmp/
# In several layers, because committing one takes three times its size in free disk.
RUN --mount=type=secret,id=ca /tmp/install.sh nvidia-cublas nvidia-cudnn-cu13 triton
RUN --mount=type=secret,id=ca /tmp/install.sh torch
RUN --mount=type=secret,id=ca /tmp/install.sh "vllm==${VLLM_VERSION}"

COPY extension /usr/local/lib/python3.11/dist-packages

WORKDIR /vllm-workspace
ENTRYPOINT ["vllm", "serve"]
