# The flags of `headway serve`. See docs/serving.md.
version: 1
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
device: cuda  # without a usable GPU, fail instead of serving from the CPU
max-num-seqs: 64  # autoscaler.yaml aims at three quarters of this
shutdown-timeout: 120  # the grace period in deployment.yaml has to cover this
log-format: json
database-url: none  # pods can't share SQLite, so batches need ../kubernetes-batches
