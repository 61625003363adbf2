"""Batches in which every sample has its own number and size of images or clips."""

import torch

from shardplan.frontend.huggingface.building import example_inputs
from shardplan.frontend.huggingface.media.sample_media import sample_media
from shardplan.sharding.sample import Sample

SEQ = 56
BY_TOKEN = ("input_ids", "labels", "attention_mask", "token_type_ids", "mm_token_type_ids")


def one_sample(model, count, size, seq=SEQ):
    """`size` is an image's height and width, or a clip's seconds. A count of 0 gives text alone."""
    is_audio = isinstance(size, float)
    sample = Sample(audio_seconds=size) if is_audio else Sample(images=max(count, 1), image_size=size)
    inputs = example_inputs(model, 1, seq, sample_media(model, sample))
    text = torch.randint(3, 90, (1, seq))
    if not count:
        return {n: text if n in BY_TOKEN[:2] else torch.zeros_like(text) for n in inputs if n in BY_TOKEN}
    inputs = {n: torch.randn_like(t) if t.is_floating_point() else t for n, t in inputs.items()}
    is_text = inputs["labels"] >= 0
    return inputs | {n: torch.where(is_text, text, inputs[n]) for n in BY_TOKEN[:2]}


def collated(samples):
    names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: padded_and_joined([sample[name] for sample in samples if name in sample]) for name in names}


def padded_and_joined(parts):
    largest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    wholes = [part.new_zeros(len(part), *largest) for part in parts]
    for whole, part in zip(wholes, parts, strict=True):
        whole[tuple(map(slice, part.shape))] = part
    return torch.cat(wholes)


def ragged_samples(model, forms, *, padded=False):
    """One for each count and size. Every second is `padded` on the right, if that is asked for."""
    torch.manual_seed(len(str(forms)))
    samples = [one_sample(model, count, size) for count, size in forms]
    for number, sample in enumerate(samples if padded else ()):
        sample["attention_mask"] = (torch.arange(SEQ) < SEQ - 3 * (number % 2))[None].long()
        sample["labels"] = sample["labels"].masked_fill(sample["attention_mask"] == 0, -100)
    return samples
