# The gateway on the CPU, for x86-64 or arm64. docs/jetson.md says how to run it.
# The latest Python that ONNX Runtime has wheels for.
ARG BASE=python:3.14-slim

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY configs configs
COPY edge_runtime edge_runtime
COPY export export
COPY train train
# Earlier versions of ONNX Runtime abort on ARM when some cores are offline.
# pyvis is needed only for a JavaScript file that the web page uses.
RUN python -m venv /opt/edgeward && /opt/edgeward/bin/pip install --no-cache-dir . 'onnxruntime>=1.32' \
    && /opt/edgeward/bin/pip install --no-cache-dir --no-deps pyvis

FROM ${BASE}
COPY --from=build /opt/edgeward /opt/edgeward
RUN useradd --system --uid 10001 edgeward && install -d -m 700 -o edgeward /var/lib/edgeward
USER 10001
ENV PATH=/opt/edgeward/bin:$PATH STATE_DIRECTORY=/var/lib/edgeward/sites EDGEWARD_CACHE_DIR=/var/lib/edgeward/cache
VOLUME /var/lib/edgeward
ENTRYPOINT ["edgeward"]
CMD ["run"]
