"""The special cases of each operator family."""

from harness.contest.families import traits_of
from harness.formats.definition import Definition
from harness.judge.families.default import Family, LowBit
from harness.judge.families.dsa import Indexer, SparseAttention
from harness.judge.families.gdn import GatedDeltaNet
from harness.judge.families.sampling import Sampling
from harness.model.settings import Settings

_FAMILIES: dict[str, type[Family]] = {
    "default": Family,
    "gdn": GatedDeltaNet,
    "low-bit": LowBit,
    "sparse-attention": SparseAttention,
    "indexer": Indexer,
    "sampling": Sampling,
}


def family_of(definition: Definition, settings: Settings) -> Family:
    return _FAMILIES[traits_of(definition).family](definition, settings)
