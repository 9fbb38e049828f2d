# The supervisor alone. From the root of the repository:
#   docker build -f deploy/Dockerfile -t vllm-supervisor .
# BASE_IMAGE needs Python 3.11 or later, with venv.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
WORKDIR /src
COPY . .
RUN python3 -m venv /opt/vllm-supervisor \
 && grep -o '^[a-z][^ ]*' requirements.lock >versions.txt \
 && /opt/vllm-supervisor/bin/pip install --no-cache-dir --constraint versions.txt . \
 && /opt/vllm-supervisor/bin/pip uninstall --yes pip setuptools

FROM ${BASE_IMAGE}
COPY --from=build /opt/vllm-supervisor /opt/vllm-supervisor
ENV PATH=/opt/vllm-supervisor/bin:$PATH STATE_DIRECTORY=/var/lib/vllm-supervisor
VOLUME /var/lib/vllm-supervisor
EXPOSE 9847
ENTRYPOINT ["vllm-supervisor"]
CMD ["--help"]
