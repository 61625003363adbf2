"""Other people's trainers: what each can express, and how it spells a plan."""

from shardplan.launchers.exporting import Export, export, exports_of
from shardplan.launchers.inexpressible import export_warnings
from shardplan.launchers.launcher import Launcher
from shardplan.launchers.registry import LAUNCHERS, launcher_named

__all__ = ["LAUNCHERS", "Export", "Launcher", "export", "export_warnings", "exports_of", "launcher_named"]
