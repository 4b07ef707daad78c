# Debian, because the CEL engine has no wheel for musl.
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY cli cli
COPY clients/kubernetes clients/kubernetes
COPY clients/python clients/python
COPY server server
COPY store store
RUN python -m venv /opt/moorage && /opt/moorage/bin/pip install --no-cache-dir ".[kubernetes]"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/moorage /opt/moorage
RUN useradd --uid 10001 --user-group --no-create-home moorage && install -d -o moorage -g moorage /data
ENV PATH=/opt/moorage/bin:$PATH
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# Where the embedded store goes.
WORKDIR /data
EXPOSE 50051 9464
ENTRYPOINT ["moorage"]
CMD ["serve", "--listen", "0.0.0.0:50051"]
