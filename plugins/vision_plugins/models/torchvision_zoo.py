"""Any classifier of torchvision."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator
from torch import nn
from torchvision import models

from vision_cli import DataSummary, VisionError, model_plugin
from vision_plugins.models.zoo import fetching, pretrained_defaults, scratch_defaults, unknown_arch

_AUXILIARY_HEADS = {"googlenet": ("aux1", "aux2"), "inception_v3": ("AuxLogits",)}


def _known(arch: str) -> str:
    if arch.lower() not in models.list_models(models):
        raise unknown_arch("torchvision", arch, models.list_models(models))
    return arch.lower()


def _expected(arch: str) -> Any:
    return models.get_model_weights(arch).DEFAULT.transforms()


def _defaults(options: Mapping[str, Any], data: DataSummary) -> dict[str, Any]:
    arch = options["arch"]
    expected = _expected(arch)
    if options["pretrained"]:
        return pretrained_defaults(expected.crop_size[0], expected.mean, expected.std)
    return scratch_defaults(arch, expected.crop_size[0], arch.startswith(("vit", "maxvit")), data)


@model_plugin(defaults=_defaults)
def torchvision_model(
    num_classes: int,
    in_channels: int,
    img_size: int,
    restoring: bool,
    arch: Annotated[str, AfterValidator(_known)] = "resnet18",
    pretrained: bool = True,
) -> nn.Module:
    """Any classifier of torchvision, such as alexnet, vgg16, googlenet, resnet50 or densenet121."""
    if in_channels != 3:
        raise VisionError("torchvision's models take colour images. Leave `channels` unset; grey ones are expanded.")
    fetch = pretrained and not restoring
    if pretrained and arch.startswith("vit") and img_size != (size := _expected(arch).crop_size[0]):
        raise VisionError(f"The weights of {arch} fit {size} px only. Leave --img-size out.")
    extra: dict[str, Any] = {"image_size": img_size} if arch.startswith("vit") else {}
    if arch in _AUXILIARY_HEADS:
        # Their weights expect a rescaling that torchvision turns on only as it downloads them.
        extra = {"transform_input": pretrained, "init_weights": not fetch}
    with fetching(arch, fetch):
        model: nn.Module = models.get_model(arch, weights="DEFAULT" if fetch else None, progress=False, **extra)
    for name in _AUXILIARY_HEADS.get(arch, ()):
        setattr(model, name, None)
        model.aux_logits = False  # type: ignore[assignment]

    name, old = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)][-1]
    if isinstance(old, nn.Linear):
        model.set_submodule(name, nn.Linear(old.in_features, num_classes))
    else:  # SqueezeNet, which also rectifies its logits.
        layers = (nn.Dropout(0.5), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(old.in_channels, num_classes))
        model.set_submodule("classifier", nn.Sequential(*layers))
    return model
