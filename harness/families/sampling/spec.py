from harness.families.spec import Spec

SPEC = Spec(matches=lambda definition: definition.op_type == "sampling" and "probs" in definition.inputs)
