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
ENV STATE_DIRECTORY=/var/lib/vllm-supervisor
EXPOSE 9847
ENTRYPOINT ["vllm-supervisor", "run", "--listen", "0.0.0.0:9847", "--", "vllm", "serve"]
