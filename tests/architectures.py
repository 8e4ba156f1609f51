"""Varied architectures of transformers, shrunk."""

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
    return model(input_ids=tokens(seed), labels=tokens(seed)).loss


def build(name):
    sizes = ARCHITECTURES[name][1]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **sizes)
    return auto_class(name).from_config(config).eval()


def auto_class(name):
    return getattr(transformers, f"AutoModelFor{ARCHITECTURES[name][0]}")


def saved(model, folder, **options):
    """Collective: the folder, once rank 0 has saved a model there."""
    if sp.world().rank == 0:
        model.save_pretrained(folder, **options)
    sp.world().barrier()
    return folder


def tokens(seed, rows=2, length=6):
    return torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
