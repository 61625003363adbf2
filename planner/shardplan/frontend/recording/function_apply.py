"""The runtime finds `replace_aliases` here."""

from shardplan.compat.functions import replace_aliases as replace_aliases
