"""The GPU kernels, as far as a CPU can take them: interpreted, and compiled for other cards."""

import os
import subprocess
import sys

import pytest
import torch

from pipeline.models.towers import tuning
from pipeline.models.towers.ops import Ops
from tests.towers.cases import CPU

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")

# The interpreter is chosen when Triton is imported. It has no bfloat16, but float32 takes the same path.
INTERPRET = """
import torch, triton.language as tl
from pipeline.models.towers import attention, tuning
from pipeline.models.towers.fused import FusedOps

def check(size, dtype, gated=False):
    tuning.check(FusedOps("nvidia"), 2, size, torch.device("cpu"), dtype, gated)

for block in [(64, torch.float32), (72, torch.float32), (88, torch.float16, True)]:
    check(*block)
print("agrees")
attention.LARGEST_SAFE_SUM = tl.constexpr(float("inf"))
check(64, torch.float32)
"""


@pytest.mark.slow
def test_interpreted_kernels_agree_with_torch_unless_their_overflow_guard_is_off():
    done = subprocess.run(
        [sys.executable, "-c", INTERPRET], env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.stdout.strip() == "agrees", done.stderr
    assert "attention with huge scores is off" in done.stderr


@pytest.mark.parametrize(
    ("card", "target", "shared_memory"),
    [("nvidia", ("cuda", 89, 32), 99 * 1024), ("amd", ("hip", "gfx942", 64), 64 * 1024)],
)
def test_attention_compiles_for_other_cards_and_fits_them(card, target, shared_memory):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from pipeline.models.towers import attention, fused

    main, tail = fused.split_head(88)
    sizes = {"HEADS": 16, "SIZE": 88, "MAIN": main, "TAIL": tail, "QUERIES": fused.QUERIES, "KEYS": fused.KEYS}
    signature = {"qkv": "*bf16", "blocks": "*i32", "out": "*bf16"} | dict.fromkeys(sizes, "constexpr")
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(3)}
    source = ASTSource(attention.attend, signature, sizes, aligned)
    kernel = triton.compile(source, GPUTarget(*target), fused.ATTENTION_OPTIONS[card])
    assert 0 < kernel.metadata.shared <= shared_memory


@pytest.mark.slow
@pytest.mark.parametrize(("name", "width"), [("rms_norm", 1280), ("gate", 3456), ("layer_norm", 4608)])
def test_the_row_kernels_compile_for_hopper_at_qwens_widths(name, width):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from pipeline.models.towers import kernels

    kernel, sizes = getattr(kernels, name), {"WIDTH": width, "COLUMNS": triton.next_power_of_2(width)}
    types = {"offset": "*fp32", "eps": "fp32"} | dict.fromkeys(sizes, "constexpr")
    source = ASTSource(kernel, {argument: types.get(argument, "*bf16") for argument in kernel.arg_names}, sizes)
    assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8}).asm["cubin"]


def test_the_check_refuses_wrong_kernels():
    class WithoutRotation(Ops):
        def attend(self, qkv, packing, turns):
            return super().attend(qkv, packing, None)

    tuning.check(Ops(), 2, 32, CPU, torch.bfloat16)
    with pytest.raises(ValueError, match="their attention is off"):
        tuning.check(WithoutRotation(), 2, 32, CPU, torch.bfloat16)


@pytest.mark.parametrize(("dtype", "reason"), [(torch.float32, "only bfloat16"), (torch.bfloat16, "triton")])
def test_the_fallback_logs_its_reason(dtype, reason, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "pipeline.models.towers.fused", raising=False)
    assert tuning.choose_ops(2, 64, torch.device("cuda"), dtype).name == "plain"
    assert reason in caplog.text
