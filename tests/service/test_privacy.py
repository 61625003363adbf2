"""What one key may see of another's, and which names a server without keys answers to."""

import socket

import pytest

from tests.service.asking import quick
from tests.workers.stack import QUICK, Stack, until

ANN, BO = ({"authorization": f"Bearer {who}-key"} for who in ("ann", "bo"))
KEYS = "ann:ann-key,bo:bo-key"


def test_a_key_sees_only_its_own_work_but_a_plans_link_is_for_all(stack):
    http, worker = stack.start_api(api_keys=KEYS), stack.start_worker()

    def listed(path, who, field="id"):
        return [item[field] for item in http.get(path, headers=who).raise_for_status().json()["items"]]

    body, row = quick(), quick()
    job = http.post("/v1/plans", json=body, headers=ANN).json()
    batch = http.post("/v1/batches", json=[row], headers=ANN).json()
    until(lambda: len(listed("/v1/plans", ANN, "plan_id")) == 2)
    worker.terminate()
    worker.wait()
    plan = f"/v1/plans/{job['plan_id']}"
    http.put("/v1/names/plans/run", json={"plan_id": job["plan_id"]}, headers=ANN).raise_for_status()
    mine = http.post(f"{plan}/validations", headers=BO).json()
    validations = [http.post(f"{plan}/validations", headers=ANN).json()["id"] for _ in range(3)]
    calibration = http.post("/v1/calibrations", json={"measure": {}}, headers=ANN).json()
    for path in (
        f"/v1/jobs/{job['id']}",
        f"/v1/jobs/{job['id']}/events",
        f"/v1/jobs/{batch['rows'][0]['job_id']}",
        f"/v1/jobs/{validations[0]}",
        f"/v1/validations/{validations[0]}",
        f"/v1/calibrations/{calibration['id']}",
        f"/v1/batches/{batch['id']}",
        f"/v1/batches/{batch['id']}?format=csv",
    ):
        assert [http.get(path, headers=who).status_code for who in (ANN, BO)] == [200, 404], path
    for path in (f"/v1/jobs/{job['id']}", f"/v1/batches/{batch['id']}"):
        refusal = http.delete(path, headers=BO)
        assert refusal.status_code == 403 and "ann" not in refusal.text
    page = http.get(f"{plan}/validations?limit=1", headers=BO).json()
    assert ([item["id"] for item in page["items"]], page["next"]) == ([mine["id"]], None)
    assert listed(f"{plan}/validations", ANN) == validations[::-1]
    assert [listed("/v1/names/plans", who, "name") for who in (ANN, BO)] == [["run"], []]

    shared = http.get(plan, headers=BO)
    assert shared.status_code == 200 and "Authorization" in shared.headers["vary"]
    assert http.get("/v1/jobs", headers=BO).headers["cache-control"] == "no-store"
    assert listed("/v1/plans", BO, "plan_id") == []
    for _ in range(2):  # answered from the cache, with no job
        assert http.post("/v1/plans", json=body, headers=BO).status_code == 200
    assert listed("/v1/plans", BO, "plan_id") == [job["plan_id"]]
    http.post("/v1/batches", json=[row], headers=BO)
    assert sorted(listed("/v1/plans", BO, "plan_id")) == sorted(listed("/v1/plans", ANN, "plan_id"))


@pytest.mark.parametrize("keys", ["", KEYS])
def test_without_keys_only_the_servers_own_names_are_answered(tmp_path, keys):
    ours = ["localhost:1", "LOCALHOST.", "127.0.0.1", "[::1]:8000", socket.gethostname(), "Plans.example:80"]
    others = ["other.example", "localhost.other.example", "127.0.0.1.other.example:8000", "[", ""]
    with Stack(tmp_path, "sqlite", **QUICK, api_keys=keys, allowed_hosts="a.example, plans.example") as stack:
        http = stack.start_api()
        for path in ("/v1/plans", "/", "/metrics"):
            statuses = [http.get(path, headers=ANN | {"host": host}).status_code for host in ours + others]
            assert statuses == [200] * len(ours) + [200 if keys else 400] * len(others)
