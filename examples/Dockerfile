# Adds graft to an image of your own. Put the wheel beside this file: see docs/install.md.
ARG BASE_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${BASE_IMAGE}

COPY vllm_graft-0.2.0-py3-none-any.whl /tmp/
RUN python3 -m pip install --no-cache-dir --no-index /tmp/vllm_graft-0.2.0-py3-none-any.whl
RUN graft apply && python3 -m vllm_graft.kernels.build
