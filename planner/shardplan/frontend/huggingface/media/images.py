"""The forms in which transformers' models take images. A model's form follows from its `forward` and its config."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.image_processing_utils import select_best_resolution

from shardplan.errors import InputError

MAX_PATCHES = 1 << 19
USUAL_SIDE = 448
"""Of an image, in pixels, if the config states no size."""
_PIXELS = ("pixel_values_images", "pixel_values", "image_pixel_values", "flattened_patches")
_MERGES = (
    "spatial_merge_size",
    "merge_size",
    "merge_kernel_size",
    "pooling_kernel_size",
    "downsample_factor",
)

Size = tuple[int, int]
Tensors = dict[str, Tensor]


class VisionTower:
    """What a model's config and `forward` say of its images."""

    def __init__(self, model: Any) -> None:
        self.name, self.config = type(model).__name__, model.config
        self.arguments = frozenset(inspect.signature(model.forward).parameters)
        self.pixels = next((name for name in _PIXELS if name in self.arguments), "")
        self._configs = [*_vision_configs(model.config), model.config]

    def setting(self, *names: str, default: Any = None) -> Any:
        """Returns the first of these that is set, in the tower's config or else in the model's."""
        found = (getattr(config, name, None) for config in self._configs for name in names)
        return next((value for value in found if value is not None), default)

    def number(self, *names: str, default: int = 1) -> int:
        value = self.setting(*names, default=default)
        return int(value[0] if isinstance(value, list | tuple) else value)

    @property
    def own_size(self) -> Size | None:
        size = self.setting("image_size")
        return (size, size) if isinstance(size, int) else size and (size[0], size[1])

    @property
    def channels(self) -> int:
        return self.number("num_channels", "in_channels", default=3)

    @property
    def patch(self) -> int:
        return self.number("patch_size", default=16)

    @property
    def merge(self) -> int:
        """How many patches, along each side, become one token."""
        return self.number(*_MERGES) * self.number("window_kernel_size")


def _vision_configs(config: Any) -> Iterator[Any]:
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if part is not None and name in ("vision_config", "encoder", "sam_config"):
            yield from _vision_configs(part)
            yield part


@dataclass(frozen=True)
class Images:
    """The images of one sample."""

    tower: VisionTower
    count: int
    size: Size

    @property
    def grid(self) -> Size:
        return self.size[0] // self.tower.patch, self.size[1] // self.tower.patch

    def rows(self, *values: int) -> Tensor:
        """Returns the same row for each image."""
        return torch.tensor([values] * self.count)


@dataclass(frozen=True)
class ImageForm:
    arguments: tuple[str, ...]
    """What `forward` takes besides the pixels."""
    resize: Callable[[VisionTower, Size], Size]
    tensors: Callable[[Images], Iterator[Tensors]]
    """One sample's tensors, in each shape that models of this form use."""
    setting: str = ""
    """What the config must have."""
    has_placeholders: bool = True
    """Whether the features take the place of tokens. Otherwise the text attends to them."""
    joined_along: int = 0
    """The dimension of the pixels in which a batch's samples follow each other."""


def _pixels(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


def _as_given(tower: VisionTower, size: Size) -> Size:
    return size


def _to_whole_tokens(tower: VisionTower, size: Size) -> Size:
    """Rounds each side to whole tokens, as the processors of towers with no fixed size do."""
    unit = tower.patch * tower.merge
    return max(round(size[0] / unit), 1) * unit, max(round(size[1] / unit), 1) * unit


def _within_own_size(tower: VisionTower, size: Size) -> Size:
    """Scales a picture down until it fits the tower's table of positions."""
    unit, scale = tower.patch * tower.merge, max(max(size) / max(tower.own_size or size), 1)
    return math.ceil(size[0] // scale / unit) * unit, math.ceil(size[1] // scale / unit) * unit


def _own_size_only(tower: VisionTower, size: Size) -> Size:
    if (own := tower.own_size) and size != own:
        raise InputError(
            f"{tower.name} takes images of {own[0]}x{own[1]} pixels only, not {size[0]}x{size[1]}. Leave "
            "--image-size out. If your processor cuts a picture into tiles, count each tile in --images."
        )
    return size


def _whole(images: Images) -> Tensors:
    return {images.tower.pixels: _pixels(images.count, images.tower.channels, *images.size)}


def _by_sample(images: Images) -> Iterator[Tensors]:
    yield {images.tower.pixels: _pixels(1, images.count, images.tower.channels, *images.size)}


def _fixed(images: Images) -> Iterator[Tensors]:
    """Whole images, in one list or by sample; or else their patches."""
    tower, patches = images.tower, math.prod(images.grid)
    yield _whole(images)
    if "image_sizes" in tower.arguments:
        yield from _sized(images)
    yield from _by_sample(images)
    if "pixel_attention_mask" in tower.arguments:
        yield next(_by_sample(images)) | {"pixel_attention_mask": images.rows(True).T}
    yield {tower.pixels: _pixels(images.count, patches, tower.channels * tower.patch**2)}
    frames = tower.number("temporal_patch_size")
    yield {tower.pixels: _pixels(images.count * patches, frames, tower.patch, tower.patch, tower.channels)}


def _strip(images: Images) -> Iterator[Tensors]:
    """All patches of all images side by side, as one picture."""
    tower, patches = images.tower, images.count * math.prod(images.grid)
    pixels = _pixels(1, tower.channels, tower.patch, patches * tower.patch)
    yield {tower.pixels: pixels, "target_sizes": images.rows(*images.grid)}


def _pooled_crops(images: Images) -> Iterator[Tensors]:
    """The whole picture and one crop, with the patches that each token pools. A place of -1 is padding."""
    tower, (height, width), crops = images.tower, images.grid, 2
    side = math.isqrt(getattr(tower.config.adapter_config, "num_pooling_positions", 4))
    places = torch.arange(crops * height * width).view(crops, height, width)
    places = torch.nn.functional.pad(places, (0, -width % side, 0, -height % side), value=-1)
    pools = places.unfold(1, side, side).unfold(2, side, side)
    tensors = {
        tower.pixels: _pixels(images.count * crops, height * width, tower.channels * tower.patch**2),
        "image_token_pooling": pools.reshape(-1, side**2).repeat(images.count, 1),
        "image_grids": images.rows(*pools.shape[1:3], *pools.shape[1:3]),
        "image_num_crops": images.rows(crops)[:, 0],
    }
    if "image_position_ids" in tower.arguments:
        positions = torch.cartesian_prod(torch.arange(1), torch.arange(height), torch.arange(width))
        tensors["image_position_ids"] = positions.repeat(images.count * crops, 1, 1)
    yield tensors


def _two_resolutions(images: Images) -> Iterator[Tensors]:
    side = images.tower.config.high_res_vision_config.image_size
    fine = _pixels(images.count, images.tower.channels, side, side)
    yield _whole(images) | {"high_res_pixel_values": fine}


def _sized(images: Images) -> Iterator[Tensors]:
    yield _whole(images) | {"image_sizes": images.rows(*images.size)}


def _patch_rows(images: Images) -> Iterator[Tensors]:
    """All patches of all images in one list, with each image's grid."""
    tower, (height, width) = images.tower, images.grid
    patches, channels, side, merge = images.count * height * width, tower.channels, tower.patch, tower.merge
    frames = tower.number("temporal_patch_size", "patch_temporal")
    grids = {
        "image_grid_thw": images.rows(1, height, width),
        "image_grid_hw": images.rows(height, width),
        "image_merge_sizes": images.rows(merge)[:, 0],
    }
    grids = {name: tensor for name, tensor in grids.items() if name in tower.arguments}
    yield grids | {tower.pixels: _pixels(patches, channels * frames * side**2)}
    yield grids | {tower.pixels: _pixels(patches, channels, side, side)}
    tokens = images.rows(1, height // merge, width // merge)
    yield {
        "image_grid_thw": tokens,
        tower.pixels: _pixels(patches // merge**2, merge * side, merge * side, channels),
    }


def _placed_patches(images: Images) -> Iterator[Tensors]:
    """A row of patches for each image, with their positions or the image's grid. They may come merged already."""
    tower = images.tower
    for side in (tower.patch, tower.patch * tower.merge):
        height, width = images.size[0] // side, images.size[1] // side
        positions = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(-1)
        tensors = {
            tower.pixels: _pixels(images.count, height * width, tower.channels * side**2),
            "image_position_ids": positions.repeat(images.count, 1, 1),
            "spatial_shapes": images.rows(height, width),
            "pixel_attention_mask": torch.ones(images.count, height * width, dtype=torch.int64),
        }
        yield {name: tensor for name, tensor in tensors.items() if name in tower.arguments}


def _numbered_patches(images: Images) -> Iterator[Tensors]:
    """Each patch begins with its row and column."""
    width = images.tower.number("patch_embed_hidden_size")
    yield {images.tower.pixels: _pixels(images.count, math.prod(images.grid), 2 + width)}


def _best_tiling(images: Images) -> Iterator[Tensors]:
    """The whole picture, and its tiles in the closest of the config's resolutions."""
    tower = images.tower
    side = tower.number("image_size")
    height, width = select_best_resolution(images.size, tower.config.image_grid_pinpoints)
    tiles, sizes = 1 + math.ceil(height / side) * math.ceil(width / side), images.rows(*images.size)
    tensors = {"image_sizes": sizes}
    if "batch_num_images" in tower.arguments:  # these tile only a sample's single image
        tiles = tiles if images.count == 1 else 1
        tensors["batch_num_images"] = torch.tensor([images.count])
    yield tensors | {tower.pixels: _pixels(images.count, tiles, tower.channels, side, side)}


def _padded_tiles(images: Images) -> Iterator[Tensors]:
    """The most tiles that the tower takes, with a mask of those that the picture covers."""
    tower = images.tower
    side, most, ratios = (
        tower.number("image_size"),
        tower.number("max_num_tiles"),
        tower.setting("supported_aspect_ratios"),
    )
    best = select_best_resolution(images.size, [(rows * side, columns * side) for rows, columns in ratios])
    rows, columns = best[0] // side, best[1] // side
    yield {
        tower.pixels: _pixels(1, images.count, most, tower.channels, side, side),
        "aspect_ratio_ids": images.rows(1 + [list(ratio) for ratio in ratios].index([rows, columns])).T,
        "aspect_ratio_mask": images.rows(*(int(tile < rows * columns) for tile in range(most)))[None],
    }


def _masked_crops(images: Images) -> Iterator[Tensors]:
    """The whole picture and as many crops as cover it, with a mask of their patches."""
    tower = images.tower
    side = tower.number("crop_size")
    rows, columns = (math.ceil(length / side) for length in images.size)
    crops, patches = (images.count, 1 + rows * columns), side // tower.patch
    yield {
        tower.pixels: _pixels(*crops, tower.channels, side, side),
        "image_sizes": images.rows(rows * side, columns * side),
        "image_attention_mask": torch.ones(*crops, patches, patches, dtype=torch.bool),
    }


_FORMS = (
    ImageForm(("image_grid_thw",), _to_whole_tokens, _patch_rows),
    ImageForm(("image_grid_hw",), _to_whole_tokens, _patch_rows),
    ImageForm(("target_sizes",), _to_whole_tokens, _strip, joined_along=-1),
    ImageForm(("image_token_pooling",), _own_size_only, _pooled_crops),
    ImageForm(("spatial_shapes",), _to_whole_tokens, _placed_patches),
    ImageForm(("image_position_ids",), _to_whole_tokens, _placed_patches),
    ImageForm(("flattened_patches",), _to_whole_tokens, _numbered_patches),
    ImageForm(("image_sizes", "image_attention_mask"), _as_given, _masked_crops, "crop_size"),
    ImageForm(("image_sizes",), _as_given, _best_tiling, "image_grid_pinpoints"),
    ImageForm(("image_sizes",), _within_own_size, _sized, "rope_parameters"),
    ImageForm(("aspect_ratio_ids",), _as_given, _padded_tiles, has_placeholders=False),
    ImageForm(
        ("image_attention_mask",), _own_size_only, _by_sample, "perceiver_config", has_placeholders=False
    ),
    ImageForm(("high_res_pixel_values",), _own_size_only, _two_resolutions),
    ImageForm((), _own_size_only, _fixed),
)


def image_form(tower: VisionTower) -> ImageForm:
    return next(
        form
        for form in _FORMS
        if tower.arguments.issuperset(form.arguments) and (not form.setting or tower.setting(form.setting))
    )


def sized_images(tower: VisionTower, count: int, size: Size | None) -> Images:
    """Returns the images at the size that reaches the tower."""
    asked = size or tower.own_size or (USUAL_SIDE, USUAL_SIDE)
    images = Images(tower, count, image_form(tower).resize(tower, (asked[0], asked[1])))
    if (patches := count * math.prod(images.grid)) > MAX_PATCHES:
        raise InputError(
            f"A sample's images have {patches:,} patches, and the limit is {MAX_PATCHES:,}. "
            "Lower --images or --image-size."
        )
    return images
