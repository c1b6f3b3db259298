"""Any model of timm, and short names for some good pretrained ones."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import timm
from pydantic import AfterValidator
from torch import nn

from vision_cli import DataSummary, VisionError, model_plugin
from vision_plugins.models.zoo import fetching, pretrained_defaults, scratch_defaults, unknown_arch


def _known(arch: str) -> str:
    """Only timm's own names. A hub address in a model file could make loading it fetch anything."""
    arch = timm.models.get_deprecated_models().get(arch) or arch
    if ":" in arch or not timm.is_model(arch):
        raise unknown_arch("timm", arch, timm.list_models())
    if "." in arch and arch not in timm.list_pretrained():
        raise unknown_arch("timm", arch, timm.list_pretrained())
    return arch


def _defaults(arch: str, pretrained: bool, data: DataSummary) -> dict[str, Any]:
    weights = timm.get_pretrained_cfg(arch)
    if pretrained and not (weights and weights.has_weights):
        raise VisionError(f"timm has no weights for '{arch}'. Use -P pretrained=false, or another arch.")
    if weights is None:
        return scratch_defaults(arch, 224, False, data)
    if pretrained:
        # The A1 recipe leaves large weights, which the usual gentle rate barely moves.
        rate = {"lr": 0.0006} if str(weights.tag).startswith("a1") else {}
        return pretrained_defaults(weights.input_size[-1], weights.mean, weights.std) | rate
    return scratch_defaults(arch, weights.input_size[-1], weights.fixed_input_size, data)


def _build(arch: str, classes: int, channels: int, size: int, fetch: bool) -> nn.Module:
    weights = timm.get_pretrained_cfg(arch)
    extra: dict[str, Any] = {"img_size": size} if weights and weights.fixed_input_size else {}
    if arch.startswith("fbnetc_100"):  # timm sets this only as it downloads, so a restored model would differ.
        extra["bn_eps"] = 1e-3
    with fetching(arch, fetch):
        return timm.create_model(arch, pretrained=fetch, num_classes=classes, in_chans=channels, **extra)


@model_plugin(defaults=lambda options, data: _defaults(options["arch"], options["pretrained"], data))
def timm_model(
    num_classes: int,
    in_channels: int,
    img_size: int,
    restoring: bool,
    arch: Annotated[str, AfterValidator(_known)] = "resnet18.a1_in1k",
    pretrained: bool = True,
) -> nn.Module:
    """Any model of timm, with its pretrained weights or without."""
    return _build(arch, num_classes, in_channels, img_size, pretrained and not restoring)


def _short_name(arch: str, summary: str) -> Callable[..., nn.Module]:
    def defaults(options: Mapping[str, Any], data: DataSummary) -> dict[str, Any]:
        return _defaults(arch, options["pretrained"], data)

    def build(num_classes: int, in_channels: int, img_size: int, restoring: bool, pretrained: bool = True) -> nn.Module:
        return _build(arch, num_classes, in_channels, img_size, pretrained and not restoring)

    build.__doc__ = summary
    return model_plugin(defaults=defaults)(build)


resnet18 = _short_name("resnet18.a1_in1k", "Pretrained ResNet-18: a quick first choice for photos.")
resnet34 = _short_name("resnet34.a1_in1k", "Pretrained ResNet-34.")
resnet50 = _short_name("resnet50.a1_in1k", "Pretrained ResNet-50.")
mobilenet_v3 = _short_name("mobilenetv3_large_100.ra_in1k", "Pretrained MobileNetV3-Large: small, for phones.")
efficientnet_b0 = _short_name("efficientnet_b0.ra_in1k", "Pretrained EfficientNet-B0.")
convnext_tiny = _short_name("convnext_tiny.fb_in22k_ft_in1k", "Pretrained ConvNeXt-T: the most accurate of these.")
