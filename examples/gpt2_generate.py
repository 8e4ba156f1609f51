"""Generate text with real GPT-2 weights, tensor-parallel in NumPy. Each rank reads only its own slices.

pip install huggingface_hub tokenizers
shardparam run -n 2 examples/gpt2_generate.py --prompt "The capital of France is"
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import shardparam as sp


def load_weights(folder, layers, width, mesh):
    """This rank's slices by name: attention by heads, the MLP by hidden units and the vocabulary by rows."""
    stored = {name.removeprefix("transformer."): tensor for name, tensor in sp.open_checkpoint(folder).items()}
    cuts = {"wte.weight": ("tp", None)}
    for block in (f"h.{n}." for n in range(layers)):
        for kind, axes in (("weight", (None, "tp")), ("bias", ("tp",))):
            fused = stored.pop(f"{block}attn.c_attn.{kind}")
            for k, part in enumerate("qkv"):
                stored[f"{block}{part}.{kind}"] = fused[..., k * width : (k + 1) * width]
            cuts |= {f"{block}{part}.{kind}": axes for part in ("q", "k", "v", "mlp.c_fc")}
        cuts |= {f"{block}{part}.c_proj.weight": ("tp", None) for part in ("attn", "mlp")}
    params = sp.ParameterTuple(
        sp.Parameter(tensor.astype(np.float32), name, layout=mesh.layout(*cuts[name]) if name in cuts else None)
        for name, tensor in stored.items()
        if not name.endswith(("attn.bias", "masked_bias"))  # causal masks
    )
    return params.init_data()


class GPT2:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_bytes())
        mesh, heads = sp.Mesh(tp=-1), self.config["n_head"]
        self.tp = mesh["tp"]
        if heads % self.tp.size:
            raise ValueError(f"the model has {heads} heads; run on a number of ranks that divides {heads}")
        self.heads = heads // self.tp.size
        self.params = load_weights(folder, self.config["n_layer"], self.config["n_embd"], mesh)
        self.seen, self.cache = 0, {}

    def norm(self, x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self.config["layer_norm_epsilon"])
        return x * self.params[f"{name}.weight"].data + self.params[f"{name}.bias"].data

    def linear(self, x, name, split_input=False):
        y = x @ self.params[f"{name}.weight"].data
        return (self.tp.all_reduce(y) if split_input else y) + self.params[f"{name}.bias"].data

    def attend(self, x, block):
        q, k, v = (self.linear(x, block + part).reshape(len(x), self.heads, -1).swapaxes(0, 1) for part in "qkv")
        if block in self.cache:
            k, v = (np.concatenate(pair, axis=1) for pair in zip(self.cache[block], (k, v)))
        self.cache[block] = k, v
        scores = q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5
        scores = np.where(np.tri(len(x), k.shape[1], self.seen, bool), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (weights / weights.sum(-1, keepdims=True)) @ v
        return self.linear(mixed.swapaxes(0, 1).reshape(len(x), -1), block + "attn.c_proj", split_input=True)

    def logits(self, tokens):
        """After each of `tokens`, which continue those of earlier calls."""
        table = self.params["wte.weight"]
        rows = np.array(tokens) - table.slices[0].start
        mine = (rows >= 0) & (rows < len(table.data))
        x = self.tp.all_reduce(table.data[rows * mine] * mine[:, None])
        x += self.params["wpe.weight"].data[self.seen : self.seen + len(tokens)]
        for block in (f"h.{n}." for n in range(self.config["n_layer"])):
            x += self.attend(self.norm(x, block + "ln_1"), block)
            h = self.linear(self.norm(x, block + "ln_2"), block + "mlp.c_fc")
            h = 0.5 * h * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h * h * h)))
            x += self.linear(h, block + "mlp.c_proj", split_input=True)
        self.seen += len(tokens)
        return self.tp.all_gather(self.norm(x, "ln_f") @ table.data.T, dim=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hugging Face name or a folder")
    parser.add_argument("--prompt", default="The best way to split a model is")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument("--logits", metavar="FILE", help="save the prompt's logits to this .npy file")
    args = parser.parse_args()
    folder = Path(args.model)
    if not folder.is_dir():
        folder = Path(
            snapshot_download(args.model, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"])
        )
    model, tokenizer = GPT2(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(args.prompt).ids
    if not 0 < len(tokens) <= model.config["n_positions"] - args.tokens:
        parser.error(f"give a prompt, and ask for at most {model.config['n_positions']} tokens with it")
    logits = model.logits(tokens)
    if args.logits and model.tp.rank == 0:
        np.save(args.logits, logits)
    for _ in range(args.tokens):
        tokens.append(int(logits[-1].argmax()))
        logits = model.logits(tokens[-1:])
    if model.tp.rank == 0:
        print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
