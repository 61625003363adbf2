"""Finds a teacher, a target network or a moving average that a pipeline has separated from the part that it follows."""

from collections.abc import Mapping, Set
from itertools import permutations

from torch import nn


def has_separated_teacher(
    model: nn.Module, holders: Mapping[str, tuple[int, ...]], learning: Set[str]
) -> bool:
    """Whether a module that gets no gradient has a sibling of its form that does, on other stages.

    A loop pairs their parameters by position. Either may have more at its end, such as a predictor.
    """
    forms = {
        id(parameter): (f"{path}.{key}".lstrip("."), (type(module), parameter.shape))
        for path, module in reversed(list(model.named_modules()))  # a tied one keeps its first name
        for key, parameter in module.named_parameters(recurse=False)
    }
    for parent in model.modules():
        parts = [child for key, child in parent.named_children() if not key.isdigit()]  # and not layers
        for teacher, student in permutations(
            [[forms[id(p)] for p in part.parameters()] for part in parts], 2
        ):
            pairs = [(t, s, a == b) for (t, a), (s, b) in zip(teacher, student, strict=False) if t != s]
            follows = all(is_alike and t not in learning for t, _, is_alike in pairs)
            if follows and any(s in learning and holders[t] != holders[s] for t, s, _ in pairs):
                return True
    return False
