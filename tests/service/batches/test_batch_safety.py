"""A batch harms neither its inputs nor another batch."""

import json
import shutil
import signal

import pytest

from shardplan_service.cli.main import main
from tests.models import MLP, cluster, llama_config
from tests.service.asking import held, quick
from tests.workers.stack import QUICK, SHARDPLAN, Stack, said, until


@pytest.mark.parametrize(
    ("text", "output"),
    [
        ("model,cluster\nmlp.json,ours.json\n", "ours.json"),
        ("model,cluster\nmlp.json,ours.json\n", "mlp.json"),
        ("model,cluster\nmlp.json,ours.json\n", "link.csv"),
        ("model,cluster\nmlp.json,~/ours.json\n", "ours.json"),
        ("model,cluster\n./llama,h100:2\n", "llama/config.json"),
        ("model,cluster\nnet.py:build,h100:2\n", "net.py"),
        ("model,cluster\nnet.py:build,h100:2\n", "sizes.py"),
        ("models: [mlp.json]\nclusters: [h100:2, ours.json]\n", "ours.json"),
        ("defaults: {cluster: ours.json}\nrequests: [{model: mlp.json}]\n", "ours.json"),
    ],
)
def test_the_output_is_never_an_input(tmp_path, monkeypatch, capsys, text, output):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "llama").mkdir()
    shutil.copy(MLP, tmp_path)
    files = {"rows": text, "ours.json": json.dumps(cluster(2)), "net.py": "import sizes", "sizes.py": "N = 1"}
    for name, content in (files | {"llama/config.json": json.dumps(llama_config(1, 64))}).items():
        (tmp_path / name).write_text(content)
    (tmp_path / "link.csv").symlink_to("ours.json")
    before = (tmp_path / output).read_bytes()
    with pytest.raises(SystemExit) as ended:
        main(["batch", str(tmp_path / "rows"), "-o", str(tmp_path / output)])
    assert ((tmp_path / output).read_bytes(), ended.value.code) == (before, 2)
    assert "would overwrite an input" in capsys.readouterr().err


@pytest.mark.parametrize("where", ["here", "on a server"])
def test_ctrl_c_leaves_the_rows_that_another_command_waits_for(tmp_path, where):
    rows = held(), quick()
    (file := tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    with Stack(tmp_path, "sqlite", **QUICK | {"lease_seconds": 30}) as stack:
        store = stack.store()
        store.check_format()
        command = [
            *SHARDPLAN,
            "batch",
            file,
            *(["--jobs", "1"] if where == "here" else ["--server", stack.start().url]),
        ]
        first = stack.spawn(command)
        until(lambda: store.records.counts().get("runs:plan"))
        second = stack.spawn(command)
        (batch_id,) = until(lambda: store.records.members("open-batches"))
        until(
            lambda: (
                len(json.loads(store.records.get([f"followers:{batch_id}"])[0] or "{}")) == 2
                or "rows ended" in second.log.read_text()
            )
        )
        first.send_signal(signal.SIGINT)
        assert first.wait(30) == 130
        stack.release(*rows)
        assert second.wait(60) == 0 and said(second, "2 of 2 rows ended: 2 done")
