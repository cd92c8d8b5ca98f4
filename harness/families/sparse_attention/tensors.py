from harness.families.tensors import Case, Family


class SparseAttention(Family):
    fewest_outputs = 1  # lse may be left out

    def bytes_read(self, case: Case) -> int | None:
        indices = case.tensor("sparse_indices")
        row_bytes = sum(x.shape[-1] * x.itemsize for x in map(case.tensor, ("ckv_cache", "kpe_cache")))
        queries = case.tensor("q_nope").nbytes + case.tensor("q_pe").nbytes
        return len(indices[indices >= 0].unique()) * row_bytes + queries + indices.nbytes


FAMILY = SparseAttention
