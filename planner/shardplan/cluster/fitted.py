"""The constants that `benchmarks/predictions` fits to published measurements."""

import tomllib
from pathlib import Path
from typing import Any

FITTED: dict[str, Any] = tomllib.loads(Path(__file__).with_name("fitted.toml").read_text("utf-8"))
