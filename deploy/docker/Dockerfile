# Build from the top of the checkout: docker build --file deploy/docker/Dockerfile --tag milmd .
FROM python:3.14-slim

# rasterio's wheels use the system's expat.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libexpat1 \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /src/
COPY milmd_dask /src/milmd_dask
# pyproject.toml bounds the versions.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "/src[all]" "jupyterlab>=4"

COPY deploy/dask.yaml /etc/dask/
COPY deploy/start-dask.sh /usr/local/bin/

# Caches go to /tmp, so that any user can run the image with a read-only root.
ENV HOME=/tmp USER=milmd NUMBA_CACHE_DIR=/tmp/numba
USER 1000:1000
WORKDIR /data
CMD ["milmd", "--help"]
