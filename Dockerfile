# The image that helm/shardline runs. For CPUs only: docker build --build-arg EXTRAS= .
# The `cuda` extra brings CUDA's libraries as wheels; the driver comes from the node.
FROM python:3.11-slim AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM python:3.11-slim
ARG EXTRAS=[cuda]
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(echo /wheel/*.whl)$EXTRAS" \
    && useradd --uid 1000 --create-home shardline
USER 1000:1000
WORKDIR /home/shardline
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 50051 8000
ENTRYPOINT ["shardline"]
CMD ["serve", "--host", "0.0.0.0"]
