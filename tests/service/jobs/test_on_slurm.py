from support.cluster import cluster, slurm, wait_for
from support.jobs import JOBS, completed, said, submit, until, upload
from support.service import served


def test_jobs_wait_train_and_are_cancelled_on_a_real_slurm(tmp_path, tiny_models, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = ["slurm", "--partition=gpu", "--cpus=2"]
    with cluster(monkeypatch):
        blocker = slurm("sbatch", "--parsable", "--partition=gpu", "--gpus=1", "--wrap=sleep 600").strip()
        with served(tmp_path / "it's home", "--models", tiny_models, before=before) as api:
            data = upload(api)
            kept, dropped = submit(api, data), submit(api, data)
            for job in kept, dropped:
                wait_for(lambda job=job: "is PENDING" in api.get(f"{JOBS}/{job}/status").text, 300)
                assert until(api, job, "pending")["status"] == "pending"
            api.post(f"{JOBS}/{dropped}/cancel")
            wait_for(lambda: dropped not in slurm("squeue", "--format=%j"))
            api.process.kill()
        slurm("scancel", blocker)
        with served(tmp_path / "it's home", "--models", tiny_models) as api:  # it follows what another submitted
            assert completed(api, kept)["status_details"]["steps_completed"] == 5
            assert said(api, kept).count("TrainingJobCreated") == 1
            assert "step 5/5" in api.get(f"{JOBS}/{kept}/container-logs").text
        assert f"{kept}-train COMPLETED" in slurm("squeue", "--states=all", "--format=%j %T")
