# vLLM's own image, with the supervisor as its PID 1. From the root of the repository:
#   docker build -f deploy/entrypoint.Dockerfile -t vllm-supervised .
# BASE_IMAGE needs `vllm` on its PATH, and Python 3.11 or later with venv.
ARG BASE_IMAGE=vllm/vllm-openai:latest

FROM ${BASE_IMAGE} AS build
WORKDIR /src
COPY . .
RUN python3 -m venv /opt/vllm-supervisor \
 && grep -o '^[a-z][^ ]*' requirements.lock >versions.txt \
 && /opt/vllm-supervisor/bin/pip install --no-cache-dir --constraint versions.txt . \
 && /opt/vllm-supervisor/bin/pip uninstall --yes pip setuptools

FROM ${BASE_IMAGE}
COPY --from=build /opt/vllm-supervisor /opt/vllm-supervisor
# A link and not PATH, so that `python3` stays vLLM's.
RUN ln -s /opt/vllm-supervisor/bin/vllm-supervisor /usr/local/bin/
# So that one volume at ~/.cache keeps every compiler's work. A script and not ENV, which could
# follow neither the user's home nor the base image's own settings. Not TRITON_CACHE_DIR, which
# would keep vLLM from putting kernels beside their graphs.
RUN printf '%s\n' '#!/bin/sh' \
    'if [ -w "$HOME/.cache" ]; then' \
    '  export TRITON_HOME="${TRITON_HOME:-$HOME/.cache/triton}"' \
    '  export TORCHINDUCTOR_CACHE_DIR="${TORCHINDUCTOR_CACHE_DIR:-$HOME/.cache/torchinductor}"' \
    '  export TRTLLM_DG_CACHE_DIR="${TRTLLM_DG_CACHE_DIR:-$HOME/.cache/tensorrt_llm}"' \
    '  export TILELANG_CACHE_DIR="${TILELANG_CACHE_DIR:-$HOME/.cache/tilelang}"' \
    '  export HUMMING_CACHE_DIR="${HUMMING_CACHE_DIR:-$HOME/.cache/humming/cache}"' \
    '  export HUMMING_TMP_DIR="${HUMMING_TMP_DIR:-$HOME/.cache/humming/tmp}"' \
    '  export CUDA_CACHE_PATH="${CUDA_CACHE_PATH:-$HOME/.cache/cuda}"' \
    'fi' \
    'exec "$@"' >/usr/local/bin/with-caches \
 && chmod 755 /usr/local/bin/with-caches
ENV STATE_DIRECTORY=/var/lib/vllm-supervisor
EXPOSE 9847
ENTRYPOINT ["with-caches", "vllm-supervisor", "run", "--listen", "0.0.0.0:9847", "--", "vllm", "serve"]
