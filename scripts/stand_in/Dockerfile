# As much of the official image as Debian, conda-forge and PyPI give: its Python with pip and uv, its
# CUDA compiler in /usr/local/cuda, compiled bytecode, its user and its entry point. It has no DeepEP
# and no prebuilt FlashInfer kernels. It adds the CPU extension, so that it can serve without a GPU.
# build.sh builds it.
ARG OS_IMAGE
FROM ${OS_IMAGE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 2000 --gid 0 --create-home vllm

COPY python /opt/python
COPY cuda /usr/local/cuda
# Last on PATH, because conda's other programs must not hide the system's.
ENV CUDA_HOME=/usr/local/cuda PATH=/usr/local/cuda/bin:${PATH}:/opt/python/bin UV_COMPILE_BYTECODE=1

ARG VLLM_VERSION
COPY requirements /tmp/requirements
COPY install.sh /tmp/
# In several layers, because committing one takes three times its size in free disk.
RUN --mount=type=secret,id=ca /tmp/install.sh nvidia-cublas nvidia-cudnn-cu13 triton
RUN --mount=type=secret,id=ca /tmp/install.sh torch
RUN --mount=type=secret,id=ca /tmp/install.sh "vllm==${VLLM_VERSION}"

ARG SITE
COPY extension ${SITE}

WORKDIR /vllm-workspace
ENTRYPOINT ["vllm", "serve"]
