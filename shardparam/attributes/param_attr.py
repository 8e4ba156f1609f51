"""`ParamAttr`: an immutable bundle of a parameter's options."""

from dataclasses import dataclass
from typing import Any

from shardparam.base.errors import WrongTypeError, check_flag, check_integer
from shardparam.init.initializer import Initializer
from shardparam.init.meta import as_initializer
from shardparam.parameters.names import check_name
from shardparam.parameters.parameter import SETTING_CHECKS
from shardparam.parameters.policies import Clip, Regularizer


@dataclass(frozen=True)
class ParamAttr:
    """Options for `LayerHelper.create_parameter`. `initializer` takes what `sp.initializer` takes.

    `name`, `learning_rate`, `regularizer`, `trainable`, `gradient_clip`, `do_model_average`, `need_clip`, `layout` and
    `layerwise_parallel` are those of `Parameter`.
    """

    name: str | None = None
    initializer: Any = None
    learning_rate: float = 1.0
    regularizer: Regularizer | None = None
    trainable: bool = True
    gradient_clip: Clip | None = None
    do_model_average: bool = True
    need_clip: bool = True
    layout: Any = None
    layerwise_parallel: bool = False

    def __post_init__(self) -> None:
        name = check_name(self.name)
        if name is None and self.name is not None:
            raise ValueError("a ParamAttr's name cannot be empty; pass None to have one generated")
        owner = f"of ParamAttr({name!r})"
        checks = {"trainable": check_flag, "layerwise_parallel": check_flag} | SETTING_CHECKS
        self.__dict__.update({key: check(getattr(self, key), f"{key} {owner}") for key, check in checks.items()})
        self.__dict__.update(
            name=name, initializer=None if self.initializer is None else as_initializer(self.initializer)
        )

    def options(self) -> dict[str, Any]:
        """The keyword arguments of `Parameter` that this stands for, besides the name and the value."""
        return {key: getattr(self, key) for key in ("trainable", "layout", "layerwise_parallel", *SETTING_CHECKS)}

    @staticmethod
    def to_attr(attr: Any) -> Any:
        """Paddle's coercions. None and True give the default, False stays, and a list gives a list.

        A string is the name, and an initializer or a regularizer fills that field.
        """
        if attr is None or attr is True:
            return ParamAttr()
        if attr is False or isinstance(attr, ParamAttr):
            return attr
        if isinstance(attr, list | tuple):
            return [ParamAttr.to_attr(item) for item in attr]
        for kind, key in ((str, "name"), (Initializer, "initializer"), (Regularizer, "regularizer")):
            if isinstance(attr, kind):
                fields: dict[str, Any] = {key: attr}
                return ParamAttr(**fields)
        raise WrongTypeError(
            f"an attr is a ParamAttr, a name, an initializer, a regularizer, None, True or False, not {attr!r}; "
            "pass other options by keyword, as in ParamAttr(initializer=0.5)"
        )

    _to_attr = to_attr  # Paddle's spelling


@dataclass(frozen=True, init=False)
class WeightNormParamAttr(ParamAttr):
    """Asks for a `WeightNorm`, whose norms run over every dim but `dim`; with `None`, over all."""

    dim: int | None = None

    def __init__(self, dim: int | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.__dict__["dim"] = None if dim is None else check_integer(dim, "WeightNormParamAttr's dim")
