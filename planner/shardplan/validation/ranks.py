"""The program that torchrun starts on each rank: `python -m shardplan.validation.ranks FOLDER`."""

import faulthandler
import fcntl
import importlib
import json
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from shardplan.validation.comparing import compare


def main(folder: Path) -> None:
    rank, job = os.environ["RANK"], json.loads((folder / "job.json").read_text())
    threading.Thread(target=_end_with, args=(folder / "alive",), daemon=True).start()
    with open(folder / f"{os.getpid()}.stack", "w") as stack:
        faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
        faulthandler.register(signal.SIGTERM, stack, all_threads=False, chain=True)
        (folder / f"{rank}.pid").write_text(str(os.getpid()))
        try:
            for name in job["imports"]:
                importlib.import_module(name)
            dist.init_process_group(job["backend"])
            report = compare(torch.load(folder / "case.pt", weights_only=True))
            (folder / f"{rank}.json").write_text(json.dumps(report))
            dist.barrier()
            dist.destroy_process_group()
        except BaseException as error:
            (folder / f"{rank}.error").write_text(
                f"{time.time()}\n{type(error).__name__}: {error}\n{traceback.format_exc()}"
            )
            os._exit(1)


def _end_with(lock: Path) -> None:
    """The caller holds this lock for as long as it lives, however it ends."""
    with open(lock) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
