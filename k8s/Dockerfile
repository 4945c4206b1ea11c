# From the repository's root: docker build -f k8s/Dockerfile -t REGISTRY/mmpipe:TAG .
ARG VLLM_VERSION=0.35.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

ARG EXTRAS=s3,gcs,azure,audio,kimi

COPY pyproject.toml README.md LICENSE /opt/mmpipe/
COPY pipeline /opt/mmpipe/pipeline

# KubeRay's submitter calls `python`, and waits for ever where there is only `python3`.
RUN uv pip install --system --no-cache --compile-bytecode "/opt/mmpipe[${EXTRAS}]" \
	&& ln -sf "$(command -v python3)" /usr/local/bin/python

# The base image's own unprivileged user.
USER 2000
ENV HOME=/home/vllm
WORKDIR /home/vllm
ENTRYPOINT []
CMD ["mmpipe", "--help"]
