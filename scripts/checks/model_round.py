"""The whole round on a pretrained model: capture its RMSNorm, judge two kernels, apply the one that passes.

    python -m scripts.checks.model_round [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--tokens 24]

It runs on a GPU if there is one, and otherwise in Triton's interpreter. The exit status is 0 if only the
right kernel passes, it answers every call, and the text is the same.
"""

import argparse
import os
import sys
import tempfile
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import harness

REFERENCE = """\
import torch


def run(hidden_states, weight, eps):
    x = hidden_states.float()
    output = weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)).to(hidden_states.dtype)
    return output
"""
RIGHT = '''\
import triton
import triton.language as tl


@triton.jit
def rmsnorm(x_ptr, weight_ptr, out_ptr, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """One row a program: out = weight * x / sqrt(mean(x^2) + eps)."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(x_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(out_ptr + offsets, tl.load(weight_ptr + columns, mask=inside) * (x * scale), mask=inside)


def run(hidden_states, weight, eps, output):
    width = weight.numel()
    rows = hidden_states.numel() // width
    rmsnorm[(rows,)](hidden_states, weight, output, eps, width, triton.next_power_of_2(width))
'''
# Random inputs have a variance of 1, which hides this. A model's embeddings are far smaller.
WRONG = RIGHT.replace("tl.sum(x * x) / WIDTH + eps", "tl.maximum(tl.sum(x * x) / WIDTH + eps, 0.1)")


@dataclass
class Round:
    before: list[int]  # tokens
    after: list[int]
    captured: Any
    report: Any
    used: Any

    @property
    def succeeded(self) -> bool:
        failed = {result.solution for result in self.report.results if result.verdict != "pass"}
        answered = set(self.used.counts) == {"right"} and not self.used.fallbacks
        return failed == {"wrong"} and answered and self.before == self.after


def mark_norms(model: Any, name: str) -> None:
    """All that the model's code needs: its RMSNorm, as a marked function."""

    @harness.operator(name)
    def rmsnorm(hidden_states: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        x = hidden_states.float()
        return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)).to(hidden_states.dtype)

    def forward(norm: Any, hidden_states: torch.Tensor) -> torch.Tensor:
        return rmsnorm(hidden_states, norm.weight, norm.variance_epsilon)

    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = types.MethodType(forward, module)


def whole_round(bench: harness.Bench, model: Any, prompt: torch.Tensor, tokens: int, folder: Path) -> Round:
    def generate() -> list[int]:
        mask = torch.ones_like(prompt)
        made = model.generate(prompt, attention_mask=mask, max_new_tokens=tokens, do_sample=False)
        return made[0, prompt.shape[1] :].tolist()

    width, eps, dataset = model.config.hidden_size, model.config.rms_norm_eps, folder / "dataset"
    name = f"rmsnorm_h{width}"
    for file, source in {"ref.py": REFERENCE, "right.py": RIGHT, "wrong.py": WRONG}.items():
        (folder / file).write_text(source)
    inputs = [f"hidden_states:f32[batch,seq_len,{width}]", f"weight:f32[{width}]", f"eps={eps}"]
    axes = {"batch": 2, "seq_len": 3}
    bench.add_to_dataset(dataset, name=name, reference=folder / "ref.py", inputs=inputs, axes=axes)

    mark_norms(model, name)
    with harness.capture(dataset) as captured:
        before = generate()
    kernels = folder / "right.py", folder / "wrong.py"
    report = bench.evaluate(*kernels, dataset=dataset, definition=name, trials=1)
    with harness.apply(dataset) as used:
        after = generate()
    return Round(before, after, captured, report, used)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any of Llama's shape")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=24)
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # before transformers imports Triton
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    chat = [{"role": "user", "content": arguments.prompt}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HARNESS_HOME"] = os.path.join(folder, "home")  # leaves the user's result store alone
        with harness.Bench(device=device) as bench:
            done = whole_round(
                bench, model.to(device), prompt["input_ids"].to(device), arguments.tokens, Path(folder)
            )
        print(done.captured, done.report, done.used, sep="\n\n")
    print(f"\nBefore: {tokenizer.decode(done.before)!r}\nAfter:  {tokenizer.decode(done.after)!r}")
    print("The round succeeded." if done.succeeded else "The round FAILED.")
    return 0 if done.succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
