import numpy as np
import pytest

from benchmarks import random_adapters
from tests import adapters
from tests.engine.models import tiny
from tests.engine.models.reference import original_logits, relative_error
from warmlane_common.config.schema import LimitSettings
from warmlane_common.errors import UserError
from warmlane_engine.backend.context import Context
from warmlane_engine.backend.kernels.adapters import NativeAdapter
from warmlane_engine.backend.model import Model
from warmlane_engine.data.plan import Chunk, Plan
from warmlane_engine.limits import resolve_limits
from warmlane_engine.models import adapter_files
from warmlane_engine.models.pull import pull

IDS = np.random.default_rng(80).integers(20, 2000, 24).tolist()
QUERIES = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("family", "settings", "scale_of"),
    [
        ("llama", {"lora_alpha": 12}, lambda module: 2),
        ("granite", {"use_rslora": True}, lambda module: 6**0.5),
        ("qwen3", {"alpha_pattern": {"v_proj": 18}}, lambda module: 3 if "v_proj" in module else 1),
        ("gemma3", {}, lambda module: 1),
    ],
)
def test_peft_gives_the_logits_of_its_merged_weights(
    best_kernels, tmp_path, tokenizer, family, settings, scale_of
):
    config = tiny.CONFIG | tiny.FAMILIES.get(family, {})
    base, merged = (tiny.write_checkpoint(tmp_path / n, tokenizer, "F32", **config) for n in "ab")
    pairs, weights = (
        random_adapters.random_pairs(adapters.linear_shapes(config), 1),
        tiny.random_weights(config),
    )
    for module, (a, b) in pairs.items():
        weights[f"{module}.weight"] += b.astype(float) @ a * scale_of(module)
    tiny.write_safetensors(merged / "model.safetensors", weights, "F32")
    folder = adapters.write_peft(tmp_path / "adapter", pairs, **settings)
    with Model(pull(f"{base}:F16"), load="weights") as model:
        adapter = NativeAdapter("digest", adapter_files.read(folder, model))
        with Context(model, resolve_limits(LimitSettings(), model.shape(), 10**9), 2) as context:
            chunk = Chunk(0, 0, 0, IDS, len(IDS), adapter=adapter)
            logits = context.run(Plan(passes=[[chunk]])).rows[0]
    assert relative_error(logits, original_logits(merged, IDS)) < 0.005
    assert relative_error(logits, original_logits(base, IDS)) > 0.05


def peft(shapes, rank=6, strength=0.1, **config):
    pairs = random_adapters.random_pairs(shapes, 0, rank, strength)
    return lambda folder: adapters.write_peft(folder / "adapter", pairs, **config)


def with_dora(folder):
    name = f"base_model.model.{QUERIES}.lora_magnitude_vector"
    path = peft({})(folder) / "adapter_model.safetensors"
    tiny.write_safetensors(path, {name: np.ones(64)})
    return path


def truncated(folder):
    path = random_adapters.write_gguf(
        folder / "a.gguf", "llama", random_adapters.random_pairs({"x": (64, 64)}, 0)
    )
    path.write_bytes(path.read_bytes()[:-500])
    return path


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (peft({QUERIES: (64, 96)}), "attn_q.weight\" is 64 by 96, and the base's is 64 by 64"),
        (peft({"model.layers.7.mlp.up_proj": (128, 64)}), 'has no matrix "blk.7.ffn_up.weight"'),
        (peft({"lm_head": (2048, 64)}), 'has no matrix "output.weight"'),
        (peft({QUERIES: (64, 64)}, rank=513), "the limit is 512"),
        (peft({QUERIES: (64, 64)}, strength=np.nan), "not finite"),
        (peft({QUERIES: (64, 64)}, peft_type="IA3"), 'wrong at "peft_type"'),
        (peft({QUERIES: (64, 64)}, alora_invocation_tokens=[1]), "is an activated LoRA"),
        (peft({}), "has no LoRA matrices"),
        (with_dora, "which is no LoRA matrix. Merge it"),
        (
            lambda folder: random_adapters.write_gguf(folder / "a.gguf", "qwen3", {}),
            'base is "llama"',
        ),
        (truncated, "is damaged"),
        (lambda folder: folder / "missing", "cannot read"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_with_the_reason(
    tiny_gguf, tmp_path, write, reason
):
    with Model(tiny_gguf, load="shape") as base, pytest.raises(UserError, match=reason):
        list(adapter_files.read(write(tmp_path), base))
