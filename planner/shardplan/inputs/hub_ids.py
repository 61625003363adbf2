"""Ids of the Hugging Face Hub, as in `owner/name@revision`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_ID = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(\w[\w./+-]*))?")


@dataclass(frozen=True, slots=True)
class HubId:
    repository: str
    revision: str | None
    """A branch, a tag or a commit. None is the main branch."""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = _ID.fullmatch(text)
        return cls(found[1], found[2]) if found else None

    def __str__(self) -> str:
        return f"{self.repository}@{self.revision}" if self.revision else self.repository

    def download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.repository, file, revision=self.revision))
