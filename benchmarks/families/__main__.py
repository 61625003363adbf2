"""Every causal language model class and image-text class of transformers, built tiny, under a plan from its config.

    python -m benchmarks.families [CLASS ...]

Each takes one step under `shard=2` on two gloo ranks, with every random draw fixed on both sides. It is `right` if
the loss and all gradients agree with plain PyTorch's. The verdict fails if any is `wrong` or `crashed`.
"""

import sys
from collections import Counter

from transformers.models.auto import modeling_auto

from benchmarks.families.outcomes import verdicts

GROUPS = {
    "Causal language models": set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()),
    "Image-text models": set(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()),
}


def main(names):
    found = verdicts(list(dict.fromkeys(names)) or sorted(set().union(*GROUPS.values())))
    for group, members in GROUPS.items():
        print(f"{group}:", dict(Counter(verdict for name, verdict in found.items() if name in members)))
    return not {"wrong", "crashed"}.isdisjoint(found.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
