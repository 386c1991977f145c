"""What NVIDIA's notebooks do, with their clients."""

import openai
import pytest
from huggingface_hub import HfApi

from support import clients
from support.cluster import wait_for
from support.jobs import ROWS, fork_commands, lines
from support.service import serving


@pytest.mark.parametrize("on_postgres", [False, True])
def test_from_upload_to_job_to_chat(on_postgres, request, tmp_path, tiny_models, monkeypatch):
    fork_commands(monkeypatch)
    database = request.getfixturevalue("postgres_server").new_database() if on_postgres else None
    with serving(tmp_path / "home", database=database, models=tiny_models) as api:
        nemo, hub = clients.sdk()(api.url), HfApi(endpoint=f"{api.url}/v1/hf", token=False)
        nemo.namespaces.create(id="team")
        hub.create_repo("team/costs", repo_type="dataset")
        for path, rows in ("training/training.jsonl", ROWS), ("validation/validation.jsonl", ROWS[:4]):
            hub.upload_file(path_or_fileobj=lines(rows), path_in_repo=path, repo_id="team/costs", repo_type="dataset")
        nemo.datasets.create(name="costs", namespace="team", files_url="hf://datasets/team/costs", project="trial")
        assert "tiny" in [config.name for config in nemo.customization.configs.list()]

        asked = {
            "name": "first",
            "config": "test/tiny",
            "dataset": {"name": "costs", "namespace": "team"},
            "output_model": "team/tuned",
            "integrations": [{"type": "wandb", "wandb": {"project": "trial", "tags": ["a"]}}],
            "hyperparameters": {
                "training_type": "sft",
                "finetuning_type": "lora",
                "epochs": 2,
                "batch_size": 4,
                "learning_rate": 0.01,
                "lora": {"adapter_dim": 32, "adapter_dropout": 0.1},
            },
        }
        jobs = nemo.customization.jobs
        job = jobs.create(**asked)
        assert (job.status, job.dataset, job.output_model) == ("created", "team/costs", f"team/tuned@{job.id}")
        assert nemo.models.retrieve(f"tuned@{job.id}", namespace="team").artifact.status == "created"
        second = jobs.create(**asked)
        assert jobs.cancel(second.id).status == "cancelled"
        wait_for(lambda: jobs.status(job.id).status not in ("created", "pending", "running"), 300)

        status = jobs.retrieve(job.id).status_details
        assert (status.status, status.steps_completed, status.percentage_done) == ("completed", 10, 100)
        assert [point.step for point in status.metrics.metrics.train_loss] == [9]
        assert [one.id for one in jobs.list(page_size=1, sort="-created_at")] == [second.id, job.id]
        assert [one.id for one in jobs.list(filter={"status": "completed", "epochs": 2})] == [job.id]
        assert "step 10/10" in jobs.container_logs(job.id).entries[job.id].logs["train"]
        assert job.output_model in [model.id for model in nemo.inference.models.list().data]
        assert "adapter_model.safetensors" in hub.list_repo_files("team/tuned", revision=job.id)

        question = {"messages": [{"role": "user", "content": ROWS[0]["prompt"]}], "max_tokens": 6, "temperature": 0}
        tuned, base = (nemo.chat.completions.create(model=name, **question) for name in (job.output_model, "test/tiny"))
        assert tuned.choices[0].message.content != base.choices[0].message.content
        with openai.OpenAI(base_url=f"{api.url}/v1", api_key="unused") as client:
            chunks = client.chat.completions.create(model=job.output_model, stream=True, **question)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == tuned.choices[0].message.content
