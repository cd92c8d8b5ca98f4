from harness.families.spec import Spec

LOW_BIT = "moe_fp8_block_scale"

SPEC = Spec(
    matches=lambda definition: definition.op_type == "moe" or LOW_BIT in definition.name,
    # One e4m3 rounding of the activations alone costs a relative error of 0.027.
    limits={"error_limit": 0.1, "matched_ratio": 0.95},
)
