"""Fills `markup/shell.html`, for the server and for a report. No name enters a page but as JSON."""

import base64
import hashlib
import json
import posixpath
import re
from collections.abc import Mapping
from string import Template
from typing import Any

from shardplan_service.dashboard.assets import PLOTLY, files, plotly_script, unwanted_style_ids

_SHELL, _THEME, _MAIN = "markup/shell.html", "scripts/theme.js", "scripts/main.js"
_RELATIVE_IMPORT = re.compile(r'(?<=from ")\.[^"]+')


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


# Plotly adds an empty style element, and fills it through the CSS object model.
_COMMON_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:"
SERVED_POLICY = (
    f"{_COMMON_POLICY}; script-src 'self'; style-src 'self' {_hash('')}; connect-src 'self'; "
    "frame-ancestors 'none'"
)


def served_page(root: str, given: Mapping[str, Any]) -> str:
    """`root` is the way up to `/`, such as `../`, so that the pages also work under a proxy's prefix."""
    head = [f'<script src="{root}static/{_THEME}"></script>']
    head += [f'<link rel="stylesheet" href="{root}static/{name}">' for name in files("styles")]
    modules = [name for name in files("scripts") if name != _THEME]
    head += [f'<link rel="modulepreload" href="{root}static/{name}">' for name in modules]
    head.append(f'<script type="module" src="{root}static/{_MAIN}"></script>')
    return _page(root, head, [], {**given, "root": root, "plotly": f"{root}static/{PLOTLY}"})


def offline_page(given: Mapping[str, Any]) -> str:
    """Each script is a data URL under an import map. Imports inherit the nonce of the script that starts them.

    The nonce is a hash of the page's data, which no name in that data can contain.
    """
    nonce = hashlib.sha256(_json(given).encode()).hexdigest()[:32]
    scripts, styles = files("scripts"), "\n".join(files("styles").values())
    policy = f"{_COMMON_POLICY}; script-src 'nonce-{nonce}'; style-src {_hash(styles)} {_hash('')}"
    modules = {name: _module_url(name, text) for name, text in scripts.items() if name != _THEME}
    head = [
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        f"<style>{styles}</style>",
        f'<script nonce="{nonce}">{scripts[_THEME]}</script>',
        f'<script nonce="{nonce}" type="importmap">{_json({"imports": modules})}</script>',
        f'<script nonce="{nonce}" type="module">import "{_MAIN}";</script>',
    ]
    return _page("", head, [f'<script nonce="{nonce}">{plotly_script()}</script>'], given)


def _page(root: str, head: list[str], tail: list[str], given: Mapping[str, Any]) -> str:
    markup = files("markup")
    body = [text for name, text in markup.items() if name != _SHELL]
    body += [f'<template id="{identity}"></template>' for identity in unwanted_style_ids()]
    body.append(f'<script type="application/json" id="given">{_json(given)}</script>')
    return Template(markup[_SHELL]).substitute(root=root, head="\n".join(head), body="\n".join(body + tail))


def _module_url(name: str, text: str) -> str:
    folder = posixpath.dirname(name)
    mapped = _RELATIVE_IMPORT.sub(lambda path: posixpath.normpath(f"{folder}/{path[0]}"), text)
    return f"data:text/javascript;base64,{base64.b64encode(mapped.encode()).decode()}"


def _json(value: Any) -> str:
    """With no `<`, nothing in it can end its script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
