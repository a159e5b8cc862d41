# One image for the head and the workers, so that their Ray and Python match.
# From the repository's root:  docker build -f cluster/Dockerfile -t distampi .
FROM python:3.11-slim

# Keep it equal to rayVersion in rayjob.yaml.
ARG RAY_VERSION=2.61.0
# Optional dependencies, such as cuda.
ARG EXTRAS=

# KubeRay's health probes call wget, and Ray's tools call ps.
RUN apt-get update \
    && apt-get install -y --no-install-recommends procps wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY distampi /src/distampi
RUN pip install --no-cache-dir "ray[default]==${RAY_VERSION}" "/src${EXTRAS:+[$EXTRAS]}" \
    && rm -rf /src

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray

# Add your own config and simulator here.
COPY --chown=ray configs configs

# The image holds no token: give RAY_AUTH_TOKEN to the container when it starts.
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 NUMBA_CACHE_DIR=/home/ray/.cache/numba
# Where Kubernetes puts the GPU's driver on some clouds.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
CMD ["distampi", "--help"]
