import pytest

from support.clients import sdk
from support.jobs import JOBS, completed, mime_commands, submit, upload
from support.service import serving


@pytest.fixture(scope="module")
def listed(tmp_path_factory, new_database, tiny_models):
    """A client, five jobs from oldest to newest, and the dataset of the first two."""
    with (
        pytest.MonkeyPatch.context() as patch,
        serving(tmp_path_factory.mktemp("home"), database=new_database(), models=tiny_models) as api,
    ):
        mime_commands(patch)
        one, other = upload(api), upload(api)
        jobs = [
            submit(api, one, fields={"project": "it's 100%"}, epochs=3),
            submit(api, one, "test/tiny-vl", {"namespace": "team"}, batch_size=8),
            submit(api, other, finetuning_type="all_weights", log_every_n_steps=2),
            submit(api, other, training_type="dpo"),
            submit(api, other),
        ]
        api.post(f"{JOBS}/{jobs[-1]}/cancel")
        for job in jobs[:-1]:
            completed(api, job)
        yield api, jobs, one


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ({"project": "it's 100%"}, [0]),
        ({"project": "%"}, []),
        ({"namespace": "team"}, [1]),
        ({"base_model": "test/tiny-vl"}, [1]),
        ({"status": "cancelled"}, [4]),
        ({"status": "completed", "training_type": "sft", "finetuning_type": "lora"}, [0, 1]),
        ({"epochs": 3}, [0]),
        ({"batch_size": 8}, [1]),
        ({"log_every_n_steps": 2}, [2]),
    ],
)
def test_filters(listed, wanted, found):
    api, jobs, _ = listed
    page = api.get(JOBS, params={f"filter[{name}]": value for name, value in wanted.items()}).json()
    assert [job["id"] for job in page["data"]] == [jobs[index] for index in found]
    assert page["filter"] == wanted and page["pagination"]["total_results"] == len(found)


def test_the_sdk_reads_every_job(listed):
    api, jobs, _ = listed
    assert [job.id for job in sdk()(api.url).customization.jobs.list()] == jobs


def test_pages_and_order(listed):
    api, jobs, dataset = listed
    pages = [
        api.get(JOBS, params={"page": page, "page_size": 2, "sort": "-created_at"}).json() for page in (1, 2, 3, 4)
    ]
    assert [job["id"] for page in pages for job in page["data"]] == jobs[::-1]
    assert pages[2]["pagination"] == {
        "page": 3,
        "page_size": 2,
        "current_page_size": 1,
        "total_pages": 3,
        "total_results": 5,
    }
    assert [job["id"] for job in api.get(JOBS, params={"filter[dataset]": dataset}).json()["data"]] == jobs[:2]


@pytest.mark.parametrize("query", ["page=0", "page_size=1001", "sort=name", "filter[status]=x", "filter[owner]=x"])
def test_a_query_that_cannot_be_answered_is_refused_by_name(listed, query):
    reply = listed[0].get(f"{JOBS}?{query}")
    assert reply.status_code == 422 and reply.json()["detail"][0]["loc"] == ["query", query.partition("=")[0]]
