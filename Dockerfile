# Any Debian or Ubuntu image whose python3 is 3.11 or newer. The CUDA libraries come with requirements.txt.
ARG BASE_IMAGE=debian:bookworm-slim
FROM ${BASE_IMAGE}

# Triton and torch.compile build their kernels at run time.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/reasoning-grpo
ENV PIP_NO_CACHE_DIR=1
COPY requirements.txt .
RUN python3 -m venv .venv && .venv/bin/pip install --quiet --requirement requirements.txt

COPY . .
RUN scripts/install.sh && mkdir -p /data /results && ln -s /results results

# Mount /data and /results. Once /data holds the model and the problems, a run needs no network.
ENV PATH=/opt/reasoning-grpo/.venv/bin:$PATH \
    HF_HOME=/data/huggingface \
    REASONING_GRPO_DATA=/data/prepared \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["./run_and_time.sh"]
