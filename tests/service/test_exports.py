import zipfile
from io import BytesIO

import shardplan
from shardplan_service.client import Client
from tests.service.asking import quick


def test_the_route_and_the_client_give_what_python_does(service):
    reply = service.http.post("/v1/estimates?wait=60", json=quick(recipe="shard=2", recompute="none"))
    plan = shardplan.Plan.from_dict(reply.json())
    local, path = shardplan.export(plan, "torch"), f"/v1/plans/{plan.id}/export"
    config = service.http.get(f"{path}/torch")
    assert (config.text, config.headers["launcher-version"]) == (local.config, local.version)
    archive = zipfile.ZipFile(BytesIO(service.http.get(f"{path}/torch?format=zip").content))
    assert {name: archive.read(name).decode() for name in archive.namelist()} == local.files
    with Client(str(service.http.base_url)) as client:
        assert client.export(plan, "torch") == local
    for name, cause in (
        ("megatron", "--for torch"),
        ("colossal", "The launchers are"),
        ("torch==1.0", "version"),
    ):
        refused = service.http.get(f"{path}/{name}")
        assert refused.status_code == 422 and cause in refused.json()["detail"]
    assert service.http.get(f"/v1/plans/{'0' * 32}/export/torch").status_code == 404
