# Build from the repository's root:
#   docker build -f deploy/Dockerfile --target slim  -t modelyard:0.2.0 .
#   docker build -f deploy/Dockerfile --target torch -t modelyard:0.2.0-torch .
ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS requirements
WORKDIR /build
COPY pyproject.toml deploy/requirements.py ./
RUN python requirements.py slim > slim.txt && python requirements.py torch > torch.txt

# Dependencies come before the source, so that an edit rebuilds only the last layers.
FROM ${PYTHON_IMAGE} AS slim-packages
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/modelyard/bin:$PATH
WORKDIR /build
COPY constraints.txt ./
COPY --from=requirements /build/slim.txt ./
RUN python -m venv /opt/modelyard \
    && pip install --constraint constraints.txt --requirement slim.txt

FROM slim-packages AS torch-packages
COPY --from=requirements /build/torch.txt ./
RUN pip install --constraint constraints.txt --requirement torch.txt

FROM slim-packages AS project
COPY pyproject.toml README.md LICENSE ./
COPY schemas schemas
COPY services services
COPY src src
RUN pip wheel --no-deps --wheel-dir /wheels .

FROM ${PYTHON_IMAGE} AS runtime
RUN useradd --uid 10001 --user-group --home-dir /data --create-home modelyard
ENV PATH=/opt/modelyard/bin:$PATH HOME=/data MODELYARD_HOME=/data/modelyard PYTHONUNBUFFERED=1
WORKDIR /data
ENTRYPOINT ["modelyard"]
CMD ["--help"]

# The quantizer and the scorer, and the whole stack on one host.
FROM runtime AS torch
COPY --from=torch-packages /opt/modelyard /opt/modelyard
RUN --mount=from=project,source=/wheels,target=/wheels \
    pip install --no-cache-dir --no-deps /wheels/*.whl
USER 10001:10001

# Every other service.
FROM runtime AS slim
COPY --from=slim-packages /opt/modelyard /opt/modelyard
RUN --mount=from=project,source=/wheels,target=/wheels \
    pip install --no-cache-dir --no-deps /wheels/*.whl
USER 10001:10001
