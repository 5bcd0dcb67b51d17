# An image with PyTorch, Roundel and a training script. In the checkout:
#
#   ./dev wheel --python 3.12
#   docker build -f deploy/docker/Dockerfile -t train .
#   docker run --rm --gpus all --shm-size 8g train
#
# Without a GPU, leave out `--gpus all`. The image needs no CUDA base: PyTorch brings NCCL, and the
# container runtime brings the driver.
FROM python:3.12-slim-bookworm

# For InfiniBand and RoCE. The versions are left open, so that Debian's security fixes arrive.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

# Replace these with your script's packages. They come first, since they are large and change least.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir scikit-learn torch

COPY dist/roundel-*-abi3-*.whl /wheels/
RUN pip install --no-cache-dir /wheels/*.whl \
    && useradd --create-home --uid 1000 trainer

USER 1000
WORKDIR /home/trainer
# Replace this with your script, here and in Dockerfile.dockerignore.
COPY examples/digits.py train.py
CMD ["roundel", "run", "-np", "2", "python", "train.py"]
