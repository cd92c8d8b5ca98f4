"""FlashInfer-Bench's files: definitions, workloads, solutions, traces and `config.toml`."""
