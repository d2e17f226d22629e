# From the repository's root: docker build -f deploy/Dockerfile -t outbox-relay:0.2.0 .
FROM python:3.13-slim AS build
ARG EXTRAS=""
COPY pyproject.toml README.md /source/
COPY outbox_relay /source/outbox_relay
COPY sql /source/sql
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir "/source${EXTRAS}"

FROM python:3.13-slim
COPY --from=build /venv /venv
ENV PATH=/venv/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
CMD ["outbox-relay", "run"]
