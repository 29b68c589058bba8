# Build from the repository's root:
#   docker build -f deploy/Dockerfile --target slim  -t modelyard:0.2.0 .
#   docker build -f deploy/Dockerfile --target torch -t modelyard:0.2.0-torch .
ARG PYTHON_IMAGE=python:3.11-slim

# A stage of its own, so that only a change of the dependencies installs them again.
FROM ${PYTHON_IMAGE} AS lists
WORKDIR /build
COPY pyproject.toml deploy/requirements.py ./
RUN python requirements.py slim > slim.txt && python requirements.py torch > torch.txt

FROM ${PYTHON_IMAGE} AS slim-packages
RUN useradd --uid 10001 --user-group --home-dir /data --create-home modelyard
ENV PATH=/opt/modelyard/bin:$PATH HOME=/data MODELYARD_HOME=/data/modelyard PYTHONUNBUFFERED=1 \
    PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /data
ENTRYPOINT ["modelyard"]
CMD ["--help"]
COPY constraints.txt /opt/lists/
COPY --from=lists /build/slim.txt /opt/lists/
RUN python -m venv /opt/modelyard \
    && pip install --constraint /opt/lists/constraints.txt --requirement /opt/lists/slim.txt

FROM slim-packages AS torch-packages
COPY --from=lists /build/torch.txt /opt/lists/
RUN pip install --constraint /opt/lists/constraints.txt --requirement /opt/lists/torch.txt

FROM slim-packages AS project
WORKDIR /build
COPY pyproject.toml README.md LICENSE ./
COPY schemas schemas
COPY services services
COPY src src
RUN pip wheel --no-deps --wheel-dir /wheels .

# The quantizer, the scorer and the predictor, and the whole stack on one host.
FROM torch-packages AS torch
RUN --mount=from=project,source=/wheels,target=/wheels pip install --no-deps /wheels/*.whl
USER 10001:10001

# Every other service.
FROM slim-packages AS slim
RUN --mount=from=project,source=/wheels,target=/wheels pip install --no-deps /wheels/*.whl
USER 10001:10001
