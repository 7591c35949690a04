# Any Debian or Ubuntu image whose python3 is 3.11 or newer. The CUDA libraries come with requirements.txt.
ARG BASE_IMAGE=debian:bookworm-slim
FROM ${BASE_IMAGE}
# With USE_INSTALLED=1 the base image's own torch and vLLM are used, as its python3 finds them.
ARG USE_INSTALLED=

# Triton and torch.compile build their kernels at run time. Without the verbs, NCCL would use sockets between nodes.
# --no-upgrade spares a vendor's own builds of them.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends --no-upgrade \
        ca-certificates g++ ibverbs-providers libibverbs1 numactl python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/reasoning-grpo
ENV PIP_NO_CACHE_DIR=1
COPY requirements.txt .
RUN [ -n "$USE_INSTALLED" ] || { python3 -m venv .venv && .venv/bin/pip install --quiet --requirement requirements.txt; }

COPY . .
RUN scripts/install.sh ${USE_INSTALLED:+--use-installed} && mkdir -p /data /results && ln -s /results results

# Under Pyxis, NVIDIA_VISIBLE_DEVICES is what gives the container its GPUs.
# Mount /data and /results. Once /data holds the model and the problems, a run needs no network.
ENV PATH=/opt/reasoning-grpo/.venv/bin:$PATH \
    HF_HOME=/data/huggingface \
    REASONING_GRPO_DATA=/data/prepared \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT []
CMD ["./run_and_time.sh"]
