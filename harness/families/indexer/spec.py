from harness.families.spec import Spec

SPEC = Spec(matches=lambda definition: definition.name.startswith("dsa_topk_indexer"))
