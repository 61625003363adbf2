# From the repository's root: docker build -f docker/Dockerfile --target api -t shardplan-api .
# The other targets are worker-cpu and worker-cuda.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS source
WORKDIR /source
COPY . .

FROM source AS api-packages
RUN docker/install.sh api /opt/shardplan

FROM source AS cpu-packages
# Give PyTorch's index of CPU builds, or the image carries CUDA libraries that it never uses.
ARG TORCH_INDEX_URL
RUN docker/install.sh worker /opt/shardplan

# PyTorch's default Linux build brings CUDA and NCCL, so the host supplies only the driver.
FROM source AS cuda-packages
RUN docker/install.sh worker /opt/shardplan

FROM ${PYTHON_IMAGE} AS runtime
RUN useradd --uid 10001 --create-home shardplan && install -d -o shardplan /data
ENV PATH=/opt/shardplan/bin:$PATH SHARDPLAN_HOME=/data HOME=/tmp
USER 10001
WORKDIR /data
ENTRYPOINT ["shardplan"]

FROM runtime AS api
COPY --from=api-packages /opt/shardplan /opt/shardplan
EXPOSE 8000
CMD ["serve", "--host", "0.0.0.0", "--port", "8000", "--jobs", "0"]

FROM runtime AS worker-cpu
COPY --from=cpu-packages /opt/shardplan /opt/shardplan
CMD ["worker"]

FROM runtime AS worker-cuda
# torch runs some operators as Triton kernels even without torch.compile, and Triton builds their launchers in C.
USER root
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
USER 10001
COPY --from=cuda-packages /opt/shardplan /opt/shardplan
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["worker", "--jobs", "0"]
