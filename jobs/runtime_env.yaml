# Installs this checkout on every node, which is how vLLM finds mmpipe's plugin:
#   ray job submit --working-dir . --runtime-env jobs/runtime_env.yaml -- python jobs/run.py conf/JOB.yaml
# Other extras: gcs, azure, audio, kimi, lora. Keep credentials out of here: Ray's dashboard shows this file.
pip:
  - mmpipe[vllm,s3] @ file://${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}
config:
  # Ray allows 600 s, and vLLM brings several gigabytes.
  setup_timeout_seconds: 3600
env_vars:
  # `ray job stop` otherwise kills the run 3 s after asking it to store its answers.
  RAY_JOB_STOP_WAIT_TIME_S: "60"
