from harness.families.spec import Spec

SPEC = Spec(matches=lambda definition: definition.sol_execbench)
