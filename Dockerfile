# The official vLLM image with the kit applied and our kernels compiled. See docs/install.md.
ARG VLLM_VERSION=0.36.0
ARG BASE_IMAGE=vllm/vllm-openai:v${VLLM_VERSION}

# `make image KIT=DIR` replaces this with a build context that holds the folder ADDED_KIT.
FROM scratch AS kits
WORKDIR /.none


FROM ${BASE_IMAGE} AS patched
ARG VLLM_VERSION
ARG TARGET=h100
# The base's interpreter that runs vLLM.
ARG PYTHON=python3

# What stock would compile at its first start, and then our kernels, come before the kit, so that a
# change to the kit does not recompile them. PRECOMPILE=0 leaves out the former.
# Copied, not mounted: podman 4's layer cache does not notice a change in a mounted folder.
ARG PRECOMPILE=1
COPY src/vllm_graft/caches /opt/vllm-graft/src/vllm_graft/caches
COPY src/vllm_graft/child.py /opt/vllm-graft/src/vllm_graft/
COPY src/vllm_graft/kernels/build.py /opt/vllm-graft/src/vllm_graft/kernels/
COPY src/vllm_graft/runtime/bytecode.py src/vllm_graft/runtime/caches.py /opt/vllm-graft/src/vllm_graft/runtime/
COPY src/vllm_graft/stage/caches.py src/vllm_graft/stage/targets.* /opt/vllm-graft/src/vllm_graft/stage/
RUN [ "${PRECOMPILE}" = 0 ] || PYTHONPATH="/opt/vllm-graft/src${PYTHONPATH:+:$PYTHONPATH}" "${PYTHON}" -B \
    -m vllm_graft.stage.caches --unsealed --target "${TARGET}" --release "${VLLM_VERSION}"

COPY src/vllm_graft/kernels /opt/vllm-graft/src/vllm_graft/kernels
COPY src/vllm_graft/stage/kernels.py /opt/vllm-graft/src/vllm_graft/stage/
RUN PYTHONPATH="/opt/vllm-graft/src${PYTHONPATH:+:$PYTHONPATH}" "${PYTHON}" -B \
    -m vllm_graft.stage.kernels --target "${TARGET}" --release "${VLLM_VERSION}"

COPY pyproject.toml setup.py LICENSE graft.lock /opt/vllm-graft/
COPY scripts/patch_ops.sh /opt/vllm-graft/scripts/
COPY src /opt/vllm-graft/src
COPY vendor_overrides /opt/vllm-graft/vendor_overrides
COPY patches /opt/vllm-graft/patches
COPY --from=kits / /opt/kits/
ARG ADDED_KIT=""
# Optional packages that the base lacks, separated by commas.
ARG ABSENT=""
# Importing vLLM would leave caches that only root could use and, on some bases, 125 MB of bytecode.
RUN scratch="$(mktemp -d)" \
    && set -- --kit @shipped ${ADDED_KIT:+--kit "/opt/kits/${ADDED_KIT}"} \
    && if [ "${PRECOMPILE}" != 0 ]; then set -- "$@" --precompile; fi \
    && TMPDIR="${scratch}" XDG_CACHE_HOME="${scratch}" PYTHONDONTWRITEBYTECODE=1 \
      /opt/vllm-graft/scripts/patch_ops.sh --python "${PYTHON}" --target "${TARGET}" \
      --absent "${ABSENT}" --compiled /opt/vllm-graft/src/vllm_graft/kernels/lib "$@" \
    && rm -rf "${scratch}"

# Loading and compiling a large model takes many minutes. A success ends the start period early.
ENV GRAFT_PYTHON="${PYTHON}"
HEALTHCHECK --interval=30s --timeout=15s --start-period=30m --retries=3 \
    CMD ["/bin/sh", "-c", "exec \"$GRAFT_PYTHON\" -m vllm_graft.stage.health"]

# A Dockerfile cannot compute a label, so these are passed in, and checked against the install.
ARG KIT_DIGEST=""
RUN "${PYTHON}" -B -m vllm_graft.stage.labels check --release "${VLLM_VERSION}" --digest "${KIT_DIGEST}"

ARG BASE_IMAGE
ARG KIT_VERSION=""
ARG REVISION=""
ARG SOURCE_URL=""
# podman's cache sees an argument change only in a RUN. Without one, it would keep the old labels.
RUN : "${BASE_IMAGE}" "${KIT_VERSION}" "${REVISION}" "${SOURCE_URL}"
# The last four also replace the base's labels, which describe vLLM's repository.
LABEL vllm-graft.kit.digest="${KIT_DIGEST}" \
      vllm-graft.kit.added="${ADDED_KIT}" \
      vllm-graft.vllm.release="${VLLM_VERSION}" \
      vllm-graft.target="${TARGET}" \
      org.opencontainers.image.title="vllm-graft" \
      org.opencontainers.image.description="vLLM with the vllm-graft patch kit and kernels" \
      org.opencontainers.image.base.name="${BASE_IMAGE}" \
      org.opencontainers.image.version="${KIT_VERSION}" \
      org.opencontainers.image.revision="${REVISION}" \
      org.opencontainers.image.source="${SOURCE_URL}" \
      org.opencontainers.image.url="${SOURCE_URL}"


# Adds make, git, quilt, pytest and the tests. Running it installs nothing and needs no network.
FROM patched AS test
RUN { command -v make && command -v git && command -v quilt; } || { \
      apt-get update && apt-get install --yes --no-install-recommends make git quilt \
      && rm -rf /var/lib/apt/lists/*; }
WORKDIR /opt/vllm-graft
COPY scripts/requirements/test.txt scripts/requirements/
# The secret is for an index behind a private certificate authority.
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && "${GRAFT_PYTHON}" -m pip install --no-cache-dir --requirement scripts/requirements/test.txt
COPY . .
# Without a GPU, releases before 0.35.0 would find no platform to test on.
RUN "${GRAFT_PYTHON}" scripts/harness/cpu_platform.py
ENV GRAFT_ENVIRONMENT=installed HF_HUB_OFFLINE=1
ENTRYPOINT []
CMD ["make", "test"]


# Last, so that it is the default. The entry point is the base's.
FROM patched AS serve
