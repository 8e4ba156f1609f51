"""Varied architectures of transformers, shrunk, train as in one process when sharded or tensor-parallel."""

import copy

import pytest
from expect import close
from torch_models import torch, transformers

import shardparam as sp

VOCABULARY = 37
WIDE = {"hidden_size": 24, "intermediate_size": 35, "num_hidden_layers": 2, "num_attention_heads": 6}
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = WIDE | TEXT | {"num_key_value_heads": 2}
BOTH_SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 3), ("ffn_dim", 35)]
}
CAUSAL, MASKED, SEQ2SEQ, IMAGES = "CausalLM", "MaskedLM", "Seq2SeqLM", "ImageClassification"
ARCHITECTURES = {
    "llama": (CAUSAL, DECODER),  # fewer key heads than ranks
    "gemma2": (CAUSAL, DECODER | {"head_dim": 4}),  # a tied head, with capped logits
    "phi3": (CAUSAL, DECODER),  # fused projections
    "mixtral": (CAUSAL, DECODER | {"intermediate_size": 20, "output_router_logits": True}),  # a loss by hooks
    "gpt2": (CAUSAL, TEXT | {"n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 9}),  # `Conv1D`
    "bloom": (CAUSAL, TEXT | {"hidden_size": 24, "n_layer": 2, "n_head": 3}),  # a custom autograd function
    "mamba": (CAUSAL, TEXT | {"hidden_size": 10, "num_hidden_layers": 2, "state_size": 4}),  # reads a Linear's weight
    "bert": (MASKED, WIDE | TEXT),
    "albert": (MASKED, WIDE | TEXT | {"embedding_size": 10}),  # one layer, run twice
    "deberta-v2": (MASKED, WIDE | TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    "t5": (SEQ2SEQ, TEXT | {"d_model": 10, "d_kv": 4, "d_ff": 35, "num_layers": 2, "decoder_start_token_id": 0}),
    "bart": (SEQ2SEQ, TEXT | BOTH_SIDES | {"d_model": 24, "max_position_embeddings": 9}),
    "vit": (IMAGES, WIDE | {"image_size": 8, "patch_size": 4}),
    "convnext": (IMAGES, {"hidden_sizes": [5, 7], "depths": [1, 1], "num_stages": 2, "layer_scale_init_value": 0.5}),
}


def loss_of(model, task, seed):
    generator = torch.Generator().manual_seed(seed)
    if task == IMAGES:
        return model(pixel_values=torch.randn(2, 3, 8, 8, generator=generator), labels=torch.arange(2)).loss
    tokens = torch.randint(3, VOCABULARY, (2, 6), generator=generator)
    return model(input_ids=tokens, labels=tokens).loss


def build(name):
    task, sizes = ARCHITECTURES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **sizes)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("split", ["shard", "tensor_parallel"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_takes_the_step_of_one_process(name, split):
    model, task, world = build(name), ARCHITECTURES[name][0], sp.world()
    reference, seeds = copy.deepcopy(model), range(world.size) if split == "shard" else [0]
    (sum(loss_of(reference, task, seed) for seed in seeds) / len(seeds)).backward()
    torch.optim.SGD(reference.parameters(), 1.0).step()

    params = sp.from_torch(model, **{split: "x"})
    loss_of(model, task, world.rank if split == "shard" else 0).backward()
    sp.optim.SGD(params, 1.0).step()
    assert any(parameter.slice_shape != parameter.shape for parameter in params)
    for key, expected in reference.named_parameters():
        close(params[key].gather(), expected.detach(), 1e-4)
