"""The settings that the contest judges each definition with, and its tracks."""

from typing import Any

MOE = "moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_e32_h7168_i2048"
SMALL_MOE = "moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_e4_h256_i128"
# The bundled dataset has these in place of definitions that are too large for a CPU.
SCALED_DOWN = {MOE: SMALL_MOE}

# Track (an op_type) -> its kernels. A track's score is the sum of theirs divided by their number.
TRACKS: dict[str, tuple[str, ...]] = {
    "moe": (MOE,),
    "dsa_paged": (
        "dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps64",
        "dsa_topk_indexer_fp8_h64_d128_topk2048_ps64",
    ),
    "gdn": ("gdn_decode_qk4_v8_d128_k_last", "gdn_prefill_qk4_v8_d128_k_last"),
}
RULES = (
    "No calls into FlashInfer, DeepGEMM or other kernel libraries; no prebuilt binaries, network, "
    "real work on the CPU or cached results.",
    "Workspaces may be reused; cuBLAS, CUTLASS headers and compiling CUDA from Python are allowed.",
    "It is judged on a B200 with Triton 3.6, in a new process for each workload.",
    "The score is the mean speedup over the baseline, or 0 if any workload fails.",
)
CONTEST_KERNELS = tuple(name for names in TRACKS.values() for name in names)
# Entries often give a track where a definition belongs, as the starter kit's template does.
TRACK_NAMES = TRACKS | {
    "fused_moe": TRACKS["moe"],
    "sparse_attention": TRACKS["dsa_paged"],
    "gated_delta_net": TRACKS["gdn"],
}

SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {"atol": 1.0, "rtol": 0.3, "matched_ratio": 0.9} for name in (MOE, SMALL_MOE)},
    "gdn_prefill_qk4_v8_d128_k_last": {"warmup": 1, "iterations": 5},
}

# The machine that the contest judges on.
CAPABILITY = (10, 0)
TARGET = "sm_100"
PYTHON_VERSION = (3, 12)
TORCH_VERSION = "2.12"
TRITON_VERSION = "3.6"
INSTALL_CONTEST = "Run `pip install 'kernel-harness[contest]'`."


def is_contest_gpu(hardware: str) -> bool:
    return "B200" in hardware.split()


def is_contest_triton(version: str) -> bool:
    return version.split(".")[:2] == TRITON_VERSION.split(".")
