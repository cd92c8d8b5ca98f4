from harness.families.spec import Spec

_NAMES = (
    "dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps1",
    "dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps64",
)

SPEC = Spec(matches=lambda definition: definition.name in _NAMES)
