"""What one sample holds besides its tokens. A config is captured with example inputs of this form."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from shardplan.inputs.shapes import format_shape


@dataclass(frozen=True, slots=True)
class Sample:
    """Each field is the option of that name. None leaves it to the model's default."""

    padded: bool = False
    images: int | None = None
    image_size: tuple[int, int] | None = None
    """Height and width, in pixels."""
    audio_seconds: float | None = None
    latent_size: tuple[int, ...] | None = None
    """Frames, if there are any, then height and width."""
    document_length: int | None = None
    """Of the documents that are packed into one sequence."""

    def given(self) -> dict[str, Any]:
        """The fields that the user set."""
        usual = asdict(USUAL_SAMPLE)
        return {name: value for name, value in asdict(self).items() if value != usual[name]}


USUAL_SAMPLE = Sample()


def spell_sample(fields: Mapping[str, Any]) -> list[str]:
    """The command line's words for these fields."""
    words = []
    for name, value in fields.items():
        words.append(f"--{name.replace('_', '-')}")
        if value is not True:
            words.append(format_shape(value) if isinstance(value, list | tuple) else f"{value:.10g}")
    return words
