"""What the dashboard needs of the service, with no browser and no worker."""

import base64
import re
import zipfile
from urllib.parse import urljoin

import pytest
from fastapi.testclient import TestClient
from hatchling.builders.wheel import WheelBuilder

from shardplan_service.app import create_app
from shardplan_service.dashboard.assets import files
from shardplan_workers.settings import Settings
from tests.models import MLP, ROOT


@pytest.fixture(scope="module")
def http():
    return TestClient(create_app(Settings()))


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("/v1/plans?limt=3", "limt: there is no such query parameter. Did you mean 'limit'?"),
        ("/v1/plans/x?wait=1", "This route takes none."),
        ("/v1/names/plans?shelf=clusters", "shelf: there is no such query parameter"),
        ("/v1/jobs/x?wait=1&wait=2", "wait: the query gives it twice"),
    ],
)
def test_a_query_parameter_is_never_ignored(http, address, message):
    reply = http.get(address)
    assert reply.status_code == 422 and message in reply.json()["detail"]


def test_a_quiet_problem_keeps_its_status_in_its_body(http):
    reply = http.get("/v1/plans/none", headers={"Prefer": "quiet-problems"})
    assert (reply.status_code, reply.json()["status"], reply.headers["cache-control"]) == (
        200,
        404,
        "no-store",
    )


@pytest.mark.parametrize("path", ["/", "/plans", "/plans/a", "/plans/a/compare/b"])
def test_a_page_finds_its_files_under_any_prefix(http, path):
    sources = re.findall(r'(?:src|href)="([^"]*static/[^"]+)"', http.get(path).text)
    found = {urljoin(f"/proxy/8000{path}", source).removeprefix("/proxy/8000/static/") for source in sources}
    assert found == {*files("scripts"), *files("styles")}


@pytest.mark.parametrize("path", ["/plans", "/plans/a%3Fb", "/plans/a/compare/b"])
def test_a_final_slash_leads_to_the_page_under_any_prefix(http, path):
    location = http.get(f"{path}/?a=1", follow_redirects=False).headers["location"]
    assert urljoin(f"/proxy/8000{path}/", location) == f"/proxy/8000{path}?a=1"


def test_only_the_dashboards_own_files_are_served(http):
    script = http.get("/static/scripts/main.js")
    assert http.get(script.url, headers={"If-None-Match": script.headers["etag"]}).status_code == 304
    for name in ("assets.py", "scripts/%2e%2e/assets.py", "markup/shell.html"):
        assert http.get(f"/static/{name}").status_code == 404


def test_no_script_turns_text_into_markup():
    for name, text in files("scripts").items():
        assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|\beval\(", text), name


@pytest.mark.parametrize(
    ("field", "content", "message"),
    [
        ("model", b"", "is empty"),
        ("model", MLP.read_bytes()[:200], "cut off"),
        ("model", b'{"stages": [], "graph": {}}', "This is a saved plan"),
        ("model", b"\x1f\x8b\x08\x00\x01\x02", "is compressed"),
        ("cluster", b"h100:8", "must give a device and its levels"),
        ("cluster", b"# note\n" * 9999, "over the limit of 32 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_upload_is_refused_with_its_cause(http, field, content, message):
    reply = http.post(
        "/v1/uploads", json={"field": field, "name": "f", "content": base64.b64encode(content).decode()}
    )
    assert reply.status_code == 422 and message in reply.json()["detail"]


def test_the_wheel_carries_the_dashboard(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    ours = {
        f"shardplan_service/dashboard/{name}"
        for kind in ("markup", "styles", "scripts")
        for name in files(kind)
    }
    assert len(ours) > 30 and ours <= set(zipfile.ZipFile(wheel).namelist())
