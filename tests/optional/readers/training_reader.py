"""Runs each folder's train.py on four ranks, from an interpreter in which transformers finds DeepSpeed."""

import json
import sys
from pathlib import Path

from tests.launchers.training import outputs_on_ranks

if __name__ == "__main__":
    print(json.dumps(outputs_on_ranks([(Path(folder), words) for folder, words in json.load(sys.stdin)])))
