"""Asking transformers whether some weights would open as a model, by loading their shapes on the meta device.

Its own code thus renames, fuses and ties them.
"""

import contextlib
import copy
import importlib.util
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardparam.hf import internals
from shardparam.hf.conversions import Conversions
from shardparam.layout.boxes import Shape


class Trial(NamedTuple):
    """How weights have loaded into one class of model."""

    architecture: str
    missing: list[str]  # they would be left random
    unused: list[str]
    misshapen: list[str]  # each with both shapes, in words
    has_both_embeddings: bool  # the input's and the head's, although the configuration ties them
    reinterpreted: list[str]  # the model has these very names, but would rename or convert what is stored under them
    in_float32: dict[str, set[str]]  # by the name of a narrow dtype, the stored names that are not cast to it

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.unused) + len(self.misshapen)


def trials(folder: str, shapes: dict[str, Shape], untie: bool = False) -> Iterator[Trial]:
    """Load weights of these shapes into each class that takes the folder's configuration, those that it names first.

    There are none if transformers is not installed, or does not know the model. A folder's own code is never run.
    """
    try:
        import transformers
        import transformers.core_model_loading
    except ImportError:
        return
    try:
        with _silence(transformers):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
            classes = _classes(transformers, config)
    except Exception:  # each model checks its configuration in its own way
        return
    if untie:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    for kind in classes:
        try:
            with _silence(transformers):
                trial = _load(kind, copy.deepcopy(config), shapes)
        except Exception:  # not every head can be built from every configuration
            continue
        yield trial


def _classes(transformers: Any, config: Any) -> list[type]:
    """The model classes for a configuration. A family that has none of its own borrows another's."""
    source_name = type(config).__module__.replace(".configuration_", ".modeling_")
    config_class = type(config)
    if importlib.util.find_spec(source_name) is None:
        base = transformers.MODEL_MAPPING[config_class]
        source_name, config_class = base.__module__, base.config_class
    names = [name for name in importlib.import_module(source_name).__all__ if not name.endswith("PreTrainedModel")]
    classes = [getattr(transformers, name, None) for name in dict.fromkeys([*(config.architectures or []), *names])]
    return [kind for kind in classes if kind and getattr(kind, "config_class", None) is config_class]


def _load(kind: type, config: Any, shapes: dict[str, Shape]) -> Trial:
    import torch

    with torch.device("meta"):
        model = kind(config)
        weights = {name: torch.empty(shape) for name, shape in shapes.items()}
    conversions = Conversions(model, shapes)
    reinterpreted = [name for name in shapes if name in conversions.own_names and not conversions.is_taken(name)]
    in_float32 = {name: _kept_wide(model, conversions, getattr(torch, name)) for name in ("float16", "bfloat16")}
    settings = internals.modeling().LoadStateDictConfig(
        device_map={"": "meta"}, weight_mapping=internals.transforms_of(model)
    )
    info, _ = internals.loading().convert_and_load_state_dict_in_model(model, weights, settings, None)
    has_both = any(info.missing_keys.isdisjoint(pair) for pair in model.all_tied_weights_keys.items())
    model.tie_weights(missing_keys=info.missing_keys, recompute_mapping=False)
    internals.drop_excused_keys(model, info)
    misshapen = {name: f"{name!r} as {tuple(own)}, not {tuple(stored)}" for name, stored, own in info.mismatched_keys}
    missing = sorted(info.missing_keys - misshapen.keys())
    unused = sorted(info.unexpected_keys)
    return Trial(kind.__name__, missing, unused, sorted(misshapen.values()), has_both, reinterpreted, in_float32)


def _kept_wide(model: Any, conversions: Conversions, dtype: Any) -> set[str]:
    """The stored names of the weights that a model of this dtype has in float32."""
    patterns = internals.patterns_kept_in_float32(model, dtype)
    kept = internals.loading().build_glob_alternation(patterns)[0].search if patterns else lambda _: False
    sources = [name for own, made in conversions.made.items() if kept(own) for name in made.converter.sources]
    return {*sources, *(name for name, own in conversions.renamed.items() if kept(own))}


@contextlib.contextmanager
def _silence(transformers: Any) -> Iterator[None]:
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"):
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if has_bars:
                logging.enable_progress_bar()
