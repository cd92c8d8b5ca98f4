"""The sizes that DeepSeek-V3.2 fixes, and that the kernels are written for."""

TOP_K = 2048
HEADS, CKV_SIZE, KPE_SIZE = 16, 512, 64
INDEX_HEADS, INDEX_SIZE, PAGE_SIZE = 64, 128, 64
