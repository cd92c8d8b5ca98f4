"""Inputs for sparse attention and the indexer, and both in float64."""

import math
from types import SimpleNamespace

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOP_K = 2048
ATTENTION = "dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps64"
INDEXER = "dsa_topk_indexer_fp8_h64_d128_topk2048_ps64"


def attention_inputs(counts, pages=12, seed=0):
    """Each token's valid indices come first, and may repeat."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(DEVICE, torch.bfloat16)

    indices = torch.randint(pages * 64, (len(counts), TOP_K), generator=generator, dtype=torch.int32)
    indices[torch.arange(TOP_K) >= torch.tensor(counts).view(-1, 1)] = -1
    return SimpleNamespace(
        q_nope=normal(len(counts), 16, 512),
        q_pe=normal(len(counts), 16, 64),
        ckv_cache=normal(pages, 64, 512),
        kpe_cache=normal(pages, 64, 64),
        sparse_indices=indices.to(DEVICE),
        sm_scale=0.135,
    )


def attention(q_nope, q_pe, ckv_cache, kpe_cache, sparse_indices, sm_scale):
    ckv, kpe = ckv_cache.flatten(0, 1), kpe_cache.flatten(0, 1)
    output, lse = q_nope.double(), q_nope[..., 0].double()
    for token, row in enumerate(sparse_indices):
        rows = row[(row >= 0) & (row < len(ckv))]
        values = ckv[rows].double()
        x = sm_scale * (q_nope[token].double() @ values.T + q_pe[token].double() @ kpe[rows].double().T)
        output[token], lse[token] = x.softmax(1) @ values, x.logsumexp(1) / math.log(2)
    return output, lse


def assert_attends(x, output, lse, unit=1.0):
    """Within 0.008, relative above `unit`: the contest's 0.01, less room for its reference's rounding."""
    expected, expected_lse = attention(**vars(x))
    assert ((output - expected).abs() <= 0.008 * expected.abs().clamp_min(unit)).all()
    torch.testing.assert_close(lse.double(), expected_lse, atol=0.006, rtol=1e-5)


def indexer_inputs(lengths, columns=None, seed=0):
    """Rows share pages, but no row has one twice."""
    generator = torch.Generator().manual_seed(seed)
    batch, columns = len(lengths), columns or -(-max(lengths) // 64)
    pages = columns + 5
    keys = (100 * torch.randn(pages, 64 * 128, generator=generator)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (0.5 + torch.rand(pages, 64, generator=generator)) / 100
    cache = torch.cat([keys.view(torch.int8), scales.view(torch.int8)], dim=1)
    table = torch.rand(batch, pages, generator=generator).argsort()[:, :columns]
    return SimpleNamespace(
        q_index_fp8=torch.randn(batch, 64, 128, generator=generator).to(torch.float8_e4m3fn).to(DEVICE),
        k_index_cache_fp8=cache.view(pages, 64, 1, 132).to(DEVICE),
        weights=torch.randn(batch, 64, generator=generator).to(DEVICE),
        seq_lens=torch.tensor(lengths, dtype=torch.int32, device=DEVICE),
        block_table=table.to(DEVICE, torch.int32).contiguous(),
    )


def cache_parts(cache):
    """Views of its keys [pages, 64, 128] as bytes, and of their scales [pages, 64]."""
    pages = cache.flatten(1)
    return pages[:, : 64 * 128].unflatten(1, (64, 128)), pages[:, 64 * 128 :].view(torch.float32)


def tokens_of(x, row):
    """The cache rows of a sequence's tokens."""
    rows = x.block_table[row, :, None].long() * 64 + torch.arange(64, device=x.block_table.device)
    return rows.flatten()[: max(int(x.seq_lens[row]), 0)]


def scores(x, row):
    keys, scales = cache_parts(x.k_index_cache_fp8)
    tokens = tokens_of(x, row)
    page, offset = tokens // 64, tokens % 64
    wide = keys[page, offset].view(torch.float8_e4m3fn).double() * scales[page, offset, None]
    return (wide @ x.q_index_fp8[row].double().T).relu() @ x.weights[row].double()


def assert_chooses(x, chosen):
    """Distinct tokens of the sequence, then -1, and none left out beats one of them by more than rounding."""
    for row, indices in enumerate(chosen):
        tokens = tokens_of(x, row)
        if len(tokens) <= TOP_K:
            assert indices.tolist() == tokens.tolist() + [-1] * (TOP_K - len(tokens)), row
        else:
            taken, score = torch.isin(tokens, indices), scores(x, row)
            assert taken.sum() == TOP_K, row
            assert score[~taken].max() <= score[taken].min() + 1e-5 * score.abs().median(), row
