# lakewright with one project. From the repository's root:
#   docker build -f deploy/Dockerfile --build-context project=PATH/TO/YOUR/PROJECT -t lakewright .

# The example, unless a build context of this name replaces it.
FROM scratch AS project
COPY deploy/project /

FROM python:3.12-slim-bookworm AS build
WORKDIR /source
COPY deploy/requirements.txt ./
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir --no-deps --requirement requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY engine engine
COPY orchestration orchestration
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps . && /opt/venv/bin/pip check

# A project's folder may also hold secrets and tables, so only the files that are named are taken.
FROM python:3.12-slim-bookworm AS chosen
ARG INCLUDE=""
WORKDIR /given
# hadolint ignore=SC2086
RUN --mount=from=project,target=/given mkdir /chosen && cp --recursive --parents lakewright.yaml $INCLUDE /chosen

FROM python:3.12-slim-bookworm
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    DAGSTER_HOME=/opt/dagster/dagster_home \
    DAGSTER_LOGS=/opt/dagster/logs \
    DAGSTER_DISABLE_TELEMETRY=1 \
    LAKEWRIGHT_PROJECT=/opt/project/lakewright.yaml
RUN useradd --create-home --uid 10001 lakewright \
    && install -d -o lakewright "$DAGSTER_HOME" "$DAGSTER_LOGS"
COPY --from=build /opt/venv /opt/venv
COPY deploy/dagster.yaml deploy/workspace.yaml /opt/dagster/dagster_home/
COPY --from=chosen --chown=10001 /chosen /opt/project
USER 10001
WORKDIR /opt/project
CMD ["lakewright", "--help"]
