"""Small random models with a loss each, and the comparison of split training with one process's."""

import copy

import numpy as np
import pytest
from expect import close

import shardparam as sp

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
VOCABULARY = 37


class Plain(torch.nn.Module):
    """With a tie, a block that runs twice, a frozen, an unused and a scalar weight."""

    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(VOCABULARY, 7), torch.nn.Linear(7, VOCABULARY)
        self.head.weight = self.table.weight
        self.blocks = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.Linear(7, 11), torch.nn.Tanh(), torch.nn.Linear(11, 7)) for _ in range(3)
        )
        self.blocks[1][0].requires_grad_(False)
        self.gain = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, tokens):
        x = self.table(tokens)
        for k in 0, 1, 0:
            x = x + self.gain * self.blocks[k](x)
        return self.head(x)


def _decoder(config):
    sizes = {"hidden_size": 24, "intermediate_size": 35, "num_attention_heads": 12, "num_key_value_heads": 12}
    options = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "head_dim": 4, "tie_word_embeddings": True}
    return transformers.AutoModelForCausalLM.from_config(config(**sizes, **options))


def _gpt2():
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"vocab_size": VOCABULARY, "n_embd": 10, "n_layer": 2, "n_head": 2, "n_positions": 9}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))


def _bert():
    no_dropout = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 12, "intermediate_size": 13}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=VOCABULARY, **sizes, **no_dropout))


def _resnet():
    config = transformers.ResNetConfig(embedding_size=5, hidden_sizes=[6, 7], depths=[1, 1], layer_type="basic")
    return torch.nn.SyncBatchNorm.convert_sync_batchnorm(transformers.ResNetForImageClassification(config))


def _lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(_decoder(transformers.LlamaConfig), config)


def _checkpointed(is_reentrant):
    model = _decoder(transformers.LlamaConfig)
    model.config.use_cache = False
    model.activation_checkpointing_enable({"use_reentrant": is_reentrant})
    return model


BUILDERS = {
    "plain": Plain,
    "llama": lambda: _decoder(transformers.LlamaConfig),
    "qwen3": lambda: _decoder(transformers.Qwen3Config),
    "gpt2": _gpt2,
    "bert": _bert,
    "resnet": _resnet,
    "lora": _lora,
    "checkpointed": lambda: _checkpointed(False),
    "reentrant": lambda: _checkpointed(True),
}
PLANS = {
    "plain": {"blocks.*.0": "column", "blocks.*.2": "row"},
    "bert": {"*.self.query": "column", "*.self.key": "column", "*.self.value": "column"}
    | {"*.intermediate.dense": "column", "*.output.dense": "row"},
}


def build(name, dtype=torch.float64):
    torch.manual_seed(0)
    return BUILDERS[name]().to(dtype).train()


def batch_for(name, step):
    rng = np.random.default_rng(step)
    return torch.from_numpy(
        rng.normal(size=(5, 3, 17, 17)) if name == "resnet" else rng.integers(0, VOCABULARY, (5, 6))
    )


def loss_of(model, batch):
    out = model(batch)
    return getattr(out, "logits", out).sin().mean()


def train(name, model, optimizer, replicas, steps, autocast=False):
    for step in steps:
        mine = batch_for(name, step).tensor_split(replicas.size)[replicas.rank]
        for batch in optimizer.accumulate([mine], weight=len):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = loss_of(model, batch)
            loss.backward()
        optimizer.step()


def train_alone(name, model, optimizer, steps, autocast=False):
    for step in steps:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = loss_of(model, batch_for(name, step))
        loss.backward()
        optimizer.step()


def assert_same_weights(model, reference, tolerance):
    with sp.torch.gathered(model):
        found = {name: tensor.double().clone() for name, tensor in model.state_dict().items()}
    assert list(found) == list(reference.state_dict())
    for name, expected in reference.state_dict().items():
        close(found[name], expected.double(), tolerance)


def assert_trains_as_one_process(name, replicas, autocast=False, **options):
    model = build(name, torch.float32 if autocast else torch.float64)
    reference = copy.deepcopy(model)
    ours = sp.optim.SGD(sp.from_torch(model, **options), 0.3, momentum=0.9)
    train(name, model, ours, replicas, range(3), autocast)
    train_alone(name, reference, torch.optim.SGD(reference.parameters(), 0.3, momentum=0.9), range(3), autocast)
    assert_same_weights(model, reference, 5e-3 if autocast else 1e-6)  # Llama's norms compute in float32
