"""`merge --config-from`: fitting weights to an original model's folder, so that they open as their model."""

import contextlib
import os
from collections import Counter
from typing import NamedTuple

from shardparam.base.dtypes import float32
from shardparam.base.errors import CheckpointError
from shardparam.base.text import first_few
from shardparam.checkpoint.format.safetensors_file import Entry
from shardparam.checkpoint.reading.catalog import Catalog, open_catalog
from shardparam.checkpoint.tools.outputs import LowRankTerm, Output, with_names
from shardparam.hf import adapters, config, folder, trial_load
from shardparam.hf.config import Config
from shardparam.hf.quantization import is_activation_scale, unpacked_name
from shardparam.layout.boxes import Shape
from shardparam.slices.stored_names import without_wrappers

_PLAIN_FLOATS = ("float16", "bfloat16", "float32", "float64")


class Configuration(NamedTuple):
    """What makes merged weights a model: the new `config.json`, and the paths of the files to copy beside it."""

    config: Config
    other_files: list[str]
    is_checked: bool  # whether the weights are known to be all that the model needs


def with_wide_weights(outputs: list[Output], dtype: str, path: str) -> list[Output]:
    """Undoes the cast to a narrow dtype for the weights that the model at `path` keeps in float32, such as routers."""
    if not os.path.exists(os.path.join(path, folder.CONFIG)):
        return outputs
    shapes = {output.name: output.entry.shape for output in outputs if not output.is_state}
    trial = next(trial_load.trials(path, shapes), None)
    kept = trial.in_float32.get(dtype, ()) if trial else ()
    return [
        output._replace(entry=Entry.of(output.name, float32, output.entry.shape))
        if output.name in kept and output.entry.dtype_name == dtype != output.source.dtype_name
        else output
        for output in outputs
    ]


class OriginalModel:
    """The folder that `--config-from` names, to which the outputs of a merge are fitted."""

    def __init__(self, path: str) -> None:
        if os.path.isfile(path):
            raise CheckpointError(f"{path} is a file; give --config-from the folder that holds {folder.CONFIG}")
        self._path, self._files = path, folder.config_files(path)
        if folder.CONFIG not in self._files:
            raise CheckpointError(f"{path} has no {folder.CONFIG}; give --config-from the folder of the original model")
        self._config = config.read_config(path)
        self._shapes: dict[str, Shape] = {}  # of its own weights, which it need not have
        with contextlib.suppress(CheckpointError):
            if (catalog := open_catalog(path)).manifest is None:
                self._shapes = {name: tensor.shape for name, tensor in catalog.tensors.items()}
        self._has_own_adapters = any(map(adapters.is_adapted, self._shapes))

    def folded(self, catalog: Catalog, outputs: list[Output]) -> list[Output]:
        """With peft's adapters folded into the weights. The names are still peft's."""
        weights = {without_wrappers(output.name): output for output in outputs if not output.is_state}
        if self._has_own_adapters or not any(map(adapters.is_adapted, weights)):
            return outputs
        records = (catalog.manifest and catalog.manifest.adapters) or []
        result = []
        for name, (source, updates) in adapters.fold(weights, records, catalog.path).items():
            terms = [LowRankTerm(weights[u.a].source, weights[u.b].source, u.scale, u.is_transposed) for u in updates]
            if terms and weights[source].entry.dtype_name not in _PLAIN_FLOATS:
                raise CheckpointError(f"cannot fold an adapter into {source!r}, which is quantized; merge with --dtype")
            result.append(weights[source].named(name)._replace(terms=tuple(terms)))
        return result + [output for output in outputs if output.is_state]

    def unwrapped(self, outputs: list[Output]) -> list[Output]:
        """Without the parts that peft, `torch.compile` and activation checkpointing add to a model's names."""
        outputs = with_names(outputs, without_wrappers, "--config-from")
        return outputs if self._has_own_adapters else with_names(outputs, adapters.base_name, "--config-from")

    def configuration(self, catalog: Catalog, outputs: list[Output]) -> Configuration:
        """The configuration for these outputs. Raises if `from_pretrained` would not open them as their model."""
        weights = [output for output in outputs if not output.is_state]
        companions = {
            name
            for output in weights
            if not output.read_scale
            for name in catalog.quantization.companions(output.source.name)
        }
        is_packed = any(unpacked_name(output.name) for output in weights)
        new = self._with_storage(catalog, weights, is_quantized=is_packed or bool(companions))
        shapes = {
            output.name: output.entry.shape
            for output in weights
            if output.source.name not in companions and not is_activation_scale(output.name)
        }
        is_original = {output.name: output.entry.shape for output in weights} == self._shapes
        is_original &= config.quantization_of(new) == config.quantization_of(self._config)
        if config.quantization_of(new):  # bytes hold several numbers each, so their shapes are not the model's
            is_packed |= any(output.entry.dtype_name == "uint8" for output in weights if output.name in shapes)
        fitted = None if is_packed else self._fitted(new, shapes, is_original, is_native=bool(catalog.manifest))
        if fitted is None:
            self._check_without_transformers(shapes, is_packed)
        others = [os.path.join(self._path, name) for name in self._files if name != folder.CONFIG]
        return Configuration(fitted or new, others, is_original or fitted is not None)

    def _with_storage(self, catalog: Catalog, weights: list[Output], is_quantized: bool) -> Config:
        """The configuration, with the quantization or the dtype that the weights have."""
        quantization = config.quantization_of(self._config)
        has_codes = any(output.entry.bits <= 8 and output.entry.dtype_name != "bool" for output in weights)
        if is_quantized or (has_codes and quantization and catalog.quantization.config):
            if not quantization or catalog.quantization.config not in ({}, quantization):
                raise CheckpointError(
                    f"{catalog.path} is quantized, and {self._path} has no quantization_config or another one; merge "
                    "with --dtype, or give --config-from the folder of the quantized model"
                )
            return self._config
        sizes = Counter[str]()
        for output in weights:
            if output.entry.dtype_name in _PLAIN_FLOATS:
                sizes[output.entry.dtype_name] += output.entry.nbytes
        return config.unquantized(self._config, max(sizes, key=sizes.__getitem__, default=None))

    def _fitted(self, new: Config, shapes: dict[str, Shape], is_original: bool, is_native: bool) -> Config | None:
        """The configuration, naming the class that takes exactly these weights. `None` if transformers cannot say."""
        failed = []
        for trial in trial_load.trials(self._path, shapes):
            if is_native and trial.reinterpreted:
                raise CheckpointError(
                    f"from_pretrained would rename or convert {trial.reinterpreted[0]!r}, which {trial.architecture} "
                    "keeps in another form than its files do; load the checkpoint into the model, and export that "
                    "with sp.hf.save_pretrained"
                )
            if is_original and not trial.misshapen:  # such as BERT's, which has the weights of two heads
                return new
            if trial.faults:
                failed.append(trial)
                continue
            new = new | {"architectures": [trial.architecture]}
            # Some readers would tie two different weights. But T5's setting also scales its outputs.
            if trial.has_both_embeddings and not new.get("is_encoder_decoder"):
                untied_trials = trial_load.trials(self._path, shapes, untie=True)
                if any(other.architecture == trial.architecture and not other.faults for other in untied_trials):
                    return config.untied(new)
            return new
        if not failed:
            return None
        best = min(failed, key=lambda trial: trial.faults)
        faults = {
            "needs": best.misshapen,
            "would get random values for": [repr(name) for name in best.missing],
            "has no place for": [repr(name) for name in best.unused],
        }
        described = " and ".join(f"{verb} {first_few(items, 3)}" for verb, items in faults.items() if items)
        raise self._misfit(f"{best.architecture} {described}")

    def _check_without_transformers(self, shapes: dict[str, Shape], is_packed: bool) -> None:
        """Raise for what the original's own weights, or the size of its vocabulary, show to be wrong."""
        for name, shape in shapes.items():
            if self._shapes.get(name, shape) != shape:
                raise self._misfit(f"it needs {name!r} as {self._shapes[name]}, not {shape}")
        size = config.vocabulary_size(self._config)
        if size and not is_packed and not any(size in shape for shape in shapes.values()):
            raise self._misfit(f"its vocab_size is {size}, which no weight has")

    def _misfit(self, why: str) -> CheckpointError:
        return CheckpointError(
            f"the weights would not open as the model of {self._path}: {why}. Give --config-from a folder with the "
            "trained model's own configuration, as from model.config.save_pretrained(folder), or mend the names with "
            "--rename. Without --config-from, they are written as they are"
        )
