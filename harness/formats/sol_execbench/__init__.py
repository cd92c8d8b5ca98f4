"""Problems in the format of NVIDIA's SOL-ExecBench, which has its own inputs and its own rule."""
