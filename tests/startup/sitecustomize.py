"""Every Python process that a test starts runs this first."""

import atexit
import gc
import os
import sys
import time
from importlib.machinery import PathFinder

gc.set_threshold(100_000)  # by default a third of torch's import goes to collections that find nothing
# The last collections take a second once torch is loaded. Ranks and `python -c` keep them: their exit is under test.
if "RANK" not in os.environ and "-c" not in sys.orig_argv:
    atexit.register(gc.freeze)


class Gate:
    """Stops the search for a model named `held...` at its first plan, until a file of that name is in GATES."""

    @classmethod
    def find_spec(cls, name, path, target=None):
        if name != "shardplan.request":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: load(module) or cls.install(module.Request)
        return spec

    @staticmethod
    def install(request):
        run = request.run

        def gated(self, *given, **options):
            if not self.model.name.startswith("held"):
                return run(self, *given, **options)
            progress, *more = given

            def say(update):
                progress(update)
                while update.best_seconds and not os.path.exists(f"{os.environ['GATES']}/{self.model.name}"):
                    time.sleep(0.02)

            return run(self, say, *more, **options)

        request.run = gated


if "GATES" in os.environ:
    sys.meta_path.insert(0, Gate)
