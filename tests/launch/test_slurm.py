"""Jobs on a real two-node Slurm. Pyxis is not installed, so containers are checked as text."""

import json
import logging
import os
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

import tunewright
from tunewright import Run, Slurm
from tunewright.cookbook.config import read_config
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.errors import RunError, SpecError
from tunewright.launch import Task
from tunewright.launch.slurm import Jobs, SlurmLauncher
from tunewright.launch.slurm import submit as submit_tasks

from support import tiny
from support.cluster import cluster, slurm, wait_for
from support.outside import command
from support.workspace import configure

SMALL = Slurm(partition="gpu", cpu_partition="cpu", cpus=2)


@pytest.fixture
def awkward(tmp_path, monkeypatch):
    """A folder to work in, on a running cluster."""
    (folder := tmp_path / """it's a "run" $HOME; 5%j""").mkdir()
    monkeypatch.chdir(folder)
    with cluster(monkeypatch):
        yield folder


def ended(jobs):
    wait_for(lambda: all(job.ended for job in jobs.status()))
    return {job.name: job.state for job in jobs.status()}


def test_the_cookbook_runs_as_a_chain_that_a_failure_stops(checkpoint, image_file, awkward, monkeypatch):
    keys = {"HF_MODEL": checkpoint("vision"), "MAX_NEW_TOKENS": 2, "CONTAINER_IMAGE": ""}
    with pytest.raises(SpecError, match="does not exist"):
        tunewright.submit_cookbook(configure(awkward, **keys, TRAIN_FILE="typo.jsonl"), slurm=SMALL)
    failing = configure(awkward, **keys, TRAIN_FILE=write_rows(awkward / "one.jsonl", [chat_row("Q", "A")]))
    monkeypatch.setenv("SQUEUE_PARTITION", "urgent")
    with pytest.raises(RunError, match=r"Slurm refused.*partition"):
        tunewright.submit_cookbook(failing, slurm=replace(SMALL, partition="typo", sbatch=("--hold",)))
    assert not slurm("squeue", "--noheader", "--partition=cpu,gpu")
    jobs = tunewright.submit_cookbook(failing, "dataprep", "train", "try", slurm=SMALL)
    assert ended(jobs) == {"dataprep": "FAILED", "train": "CANCELLED", "try": "CANCELLED"}
    assert "too few questions" in command("slurm", "logs", failing).stdout

    config = configure(awkward, **keys, TRAIN_FILE=image_file)
    submitted = command("slurm", "--partition=gpu", "--cpus=2", "--sbatch=--comment=mine", "run", config, "--json")
    assert [job["name"] for job in json.loads(submitted.stdout)] == [
        "download",
        "dataprep",
        "convert",
        "train",
        "merge",
        "try",
    ]
    with pytest.raises(RunError, match="Wait, or cancel"):
        tunewright.submit_cookbook(config, slurm=SMALL)
    assert set(ended(jobs).values()) == {"COMPLETED"}, jobs.log()
    monkeypatch.delenv("SQUEUE_PARTITION")
    shown = {job.name: slurm("squeue", "-h", "-t", "all", "-j", job.id, "-o", "%N %k").strip() for job in jobs.status()}
    assert shown == {name: f"{'card' if name in ('train', 'try') else 'plain'} mine" for name in shown}
    assert "exact match" in jobs.log("try") and (awkward / "work/trained/finance-lora/merged_hf/config.json").exists()

    monkeypatch.setattr("tunewright.launch.slurm._slurm", lambda *_: "")  # as when Slurm has forgotten them
    assert {job.state for job in jobs.status()} == {"COMPLETED"}


@pytest.mark.long
def test_a_job_that_is_warned_preempted_and_cancelled_ends_as_an_unbroken_one(checkpoint, text_file, awkward):
    spec, run = tiny.spec_for(checkpoint("moe"), text_file, "train.max_steps=300"), Run("run")
    spec = spec.updated("train.save_every=0", "train.batch_size=2")
    jobs = tunewright.submit_training(spec, "run", SMALL)
    (number,) = (job.id for job in jobs.status())

    def once_training(starts):
        def training():
            assert jobs.status()[0].state != "FAILED", jobs.log()
            return len(run.events("resume")) == starts - 1 and len(run.events("step")) > run.last_step

        wait_for(training)

    once_training(1)
    slurm("scancel", "--signal=TERM", number)  # what --signal does before the time limit
    once_training(2)
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")
    once_training(3)
    assert jobs.cancel() == ["train"] and ended(jobs) == {"train": "CANCELLED"}
    assert [event["step"] for event in run.events("stop")] == run.saved_steps and len(run.saved_steps) == 3

    with pytest.raises(RunError, match="--resume"):
        tunewright.submit_training(spec, "run", SMALL)
    with pytest.raises(RunError, match=r"lora\.rank was 4"):
        tunewright.submit_training(spec.updated("lora.rank=9"), "run", SMALL, resume=True)
    assert ended(tunewright.submit_training(run.spec, "run", SMALL, resume=True)) == {"train": "COMPLETED"}
    losses = [[step["loss"] for step in one.events("step")] for one in (run, tunewright.train(spec, "unbroken"))]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5) and len(losses[0]) == 300


def test_a_job_on_two_nodes_is_requeued_and_ends_as_one_process_would(checkpoint, text_file, awkward):
    keys = {"HF_MODEL": checkpoint("even_vision"), "TRAIN_FILE": text_file, "CONTAINER_IMAGE": "", "EPOCHS": 10}
    keys |= {"GPUS_PER_NODE": 1, "TRAIN_TP": 1, "TRAIN_EP": 2, "SETTINGS": "train.batch_size=2 train.device=cpu"}
    config, run = configure(awkward, **keys), Run("work/trained/finance-lora")
    tunewright.run_cookbook(config, "dataprep")
    jobs = tunewright.submit_cookbook(config, "train", slurm=Slurm(partition="both", gpus="0", nodes=2, cpus=1))
    (number,) = (job.id for job in jobs.status())
    wait_for(lambda: run.events("step") or jobs.status()[0].ended)
    slurm("scancel", "--signal=TERM", number)
    assert ended(jobs) == {"train": "COMPLETED"}, jobs.log()
    starts = run.events("start") + run.events("resume")
    assert [(start["world_size"], start["parallel"]["ep"]) for start in starts] == [(2, 2), (2, 2)]
    assert jobs.log().count("== train ==") == 2 and jobs.log().count("step 1/") == 1
    assert slurm("squeue", "-h", "-t", "all", "-o", "%D").strip() == "2"
    unbroken = tunewright.train(read_config(config).spec, "unbroken")
    losses = [[step["loss"] for step in one.events("step")] for one in (run, unbroken)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_a_list_of_nodes_is_for_the_job_that_takes_several(awkward, monkeypatch):
    monkeypatch.setattr("sys.executable", "/bin/true")
    (awkward / "nodes").write_text("plain\ncard\n")
    tasks = [Task("dataprep", (), on_gpu=False), Task("train", (), on_gpu=True, processes=2)]
    settings = Slurm(partition="both", cpu_partition="cpu", gpus="0", nodes=2, cpus=1)

    def asked_for(jobs):
        return [slurm("squeue", "-h", "-t", "all", "-j", job.id, "-o", "%D %n").split() for job in jobs.status()]

    for number, option in enumerate(("--nodelist=card,plain", "-wcard,plain", "--nodefile=nodes")):
        listing = replace(settings, sbatch=(option, "--hold"))
        one, several = asked_for(submit_tasks(listing, tasks, awkward / str(number), {}, dry_run=False))
        assert one == ["1"] and several[0] == "2" and sorted(several[1].split(",")) == ["card", "plain"]
    SlurmLauncher(listing).start(tasks[0], awkward / "service", os.environ)
    assert asked_for(Jobs(awkward / "service")) == [["1"]]
    pinned = replace(settings, nodes=1, sbatch=("--nodelist=plain",))
    assert asked_for(submit_tasks(pinned, tasks[:1], awkward / "pinned", {}, dry_run=False)) == [["1", "plain"]]


def test_a_job_that_saved_nothing_is_requeued_only_if_it_was_preempted(checkpoint, text_file, awkward, monkeypatch):
    (loading := awkward / "python").write_text("#!/bin/sh\necho loading\nexec sleep 99\n")
    loading.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(loading))
    settings = replace(SMALL, partition="graceful", sbatch=("--mem-per-cpu=1G", "--cpus-per-task=1"))
    jobs = tunewright.submit_training(tiny.spec_for(checkpoint("moe"), text_file), "run", settings)
    assert "--signal=TERM@300" in jobs.scripts["train"]
    wait_for(lambda: "loading" in jobs.log())
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")
    wait_for(lambda: jobs.log().count("loading") == 2)
    slurm("scancel", "--signal=TERM", jobs.status()[0].id)
    assert ended(jobs) == {"train": "FAILED"} and "more --time" in jobs.log()


def test_a_job_gets_its_own_variables_and_not_those_of_the_shell_that_submits_it(awkward, monkeypatch):
    (printing := awkward / "python").write_text("#!/bin/sh\nexec env\n")
    printing.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(printing))
    own = {"HF_HOME": "/models", "MLFLOW_EXPERIMENT_NAME": "a, b", "OTHER": "1"}

    def variables_of(name, variables, *options):
        task, settings = Task("train", (), on_gpu=False), replace(SMALL, sbatch=options)
        jobs = submit_tasks(settings, [task], awkward / name, {}, False, os.environ | own | variables)
        assert ended(jobs) == {"train": "COMPLETED"}, jobs.log()
        return dict(line.split("=", 1) for line in jobs.log().splitlines() if "=" in line)

    slurm("sbatch", "--wait", "--mem-per-cpu=1G", "--output=/dev/null", "--wrap=srun env > outer")
    outer = dict(
        line.split("=", 1) for line in (awkward / "outer").read_text().splitlines() if line.startswith("SLURM")
    )
    assert outer["SLURM_MEM_PER_CPU"] == "1024"
    stale = {"RANK": "3", "MASTER_ADDR": "127.0.0.9", "CUDA_VISIBLE_DEVICES": "5", "SLURM_CPU_BIND": "none"}
    seen = variables_of("nested", outer | stale | {"SBATCH_GRES": "gpu:1", "SBATCH_ERROR": "/dev/null"})
    assert own.items() < seen.items() and not {"SLURM_MEM_PER_CPU", "RANK", "MASTER_ADDR", "CUDA_VISIBLE_DEVICES"} & {
        *seen
    }

    needed = {"HF_HOME": "/models", "MLFLOW_EXPERIMENT_NAME": "a, b", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    for seen in (variables_of("variable", {"SBATCH_EXPORT": "NONE"}), variables_of("flag", {}, "--export=NEW=2")):
        assert needed.items() < seen.items() and "OTHER" not in seen
    assert seen["NEW"] == "2"

    (planted := awkward / f"tunewright-triton-{os.getuid()}").mkdir()
    os.chown(planted, 12345, 12345)
    cache = Path(variables_of("shared", {"TMPDIR": str(awkward), "TRITON_CACHE_DIR": ""})["TRITON_CACHE_DIR"])
    assert cache != planted and cache.stat().st_uid == os.getuid()


@pytest.mark.parametrize("name", ["SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_CLUSTERS", "SLURM_CLUSTERS"])
def test_a_variable_is_refused_as_its_flag_is(name, tmp_path):
    with pytest.raises(SpecError, match=f"{name} acts as .* Unset it"):
        submit_tasks(SMALL, [Task("train", (), on_gpu=True)], tmp_path, {}, True, {name: "1"})


@pytest.mark.parametrize(
    ("image", "given"),
    [
        *((same, same) for same in ("./nemo.squashfs", "../images.d/nemo", "/images.d/nemo.img", "ubuntu:24.04")),
        *((same, same) for same in ("dockerd://tw:latest", "podman://registry.example/tw", "registry.example#a/tw")),
        ("images.d/nemo.squashfs", "{here}/images.d/nemo.squashfs"),
        ("docker://me@registry.example:5000/team/tw:1", "me@registry.example:5000#team/tw:1"),
    ],
)
def test_an_image_is_named_as_pyxis_reads_it(image, given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jobs = submit_tasks(Slurm(image=image), [Task("train", (), on_gpu=True)], tmp_path, {}, dry_run=True)
    assert f"--container-image={given.format(here=tmp_path)}" in srun_of(jobs.scripts["train"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sbatch": ("--qos", "high")}, "one whole option"),
        ({"sbatch": ("--array=0-3",)}, "could not be followed"),
        ({"sbatch": ("--arr=0-3",)}, "could not be followed"),
        ({"time": "10:59"}, "too little"),
        ({"time": "0-0:10"}, "too little"),
        ({"gpus": "many"}, "takes a count"),
        ({"nodes": 0}, "at least 1"),
        ({"mounts": ("typo",)}, "does not exist"),
    ],
)
def test_a_bad_setting_is_refused(settings, message):
    with pytest.raises(SpecError, match=message):
        Slurm(**settings)


def srun_of(script):
    return shlex.split(next(line for line in script.splitlines() if line.startswith("srun")))


def test_only_training_takes_many_gpus(checkpoint, text_file, tmp_path):
    def options(script):
        return set(shlex.split(script.splitlines()[1].removeprefix("#")))

    config, many = configure(tmp_path, TRAIN_FILE=text_file), Slurm(gpus="h200:8", nodes=2)
    scripts = tunewright.submit_cookbook(config, slurm=many, dry_run=True).scripts
    training = "--nodes=2 --ntasks=16 --ntasks-per-node=8 --gpus-per-node=h200:8 --cpus-per-task=8 --mem=512G"
    trying = "--nodes=1 --ntasks=1 --gpus-per-node=h200:1 --cpus-per-task=16 --mem=64G"
    assert {*training.split()} < options(scripts["train"]) and {*trying.split()} < options(scripts["try"])
    staged = configure(tmp_path, TRAIN_FILE=text_file, GRPO_STEPS=5)
    later = tunewright.submit_cookbook(staged, slurm=many, dry_run=True).scripts
    assert [*later] == [*scripts, "grpo", "try-grpo"] and "'try grpo'" in later["try-grpo"]
    assert {*training.split()} < options(later["grpo"]) and {*trying.split()} < options(later["try-grpo"])
    config = configure(tmp_path, TRAIN_FILE=text_file)
    assert "--kill-on-bad-exit=0" in srun_of(scripts["train"]) and "MASTER_ADDR" not in scripts["try"]

    def submit(settings, *changes):
        spec = tiny.spec_for(checkpoint("even_vision"), text_file, *changes)
        return options(tunewright.submit_training(spec, tmp_path / "run", settings, dry_run=True).scripts["train"])

    on_cpus = Slurm(gpus="0", nodes=2, cpus=6)
    assert {"--ntasks=4", "--ntasks-per-node=2", "--cpus-per-task=3"} < submit(on_cpus, "parallel.processes=4")
    with pytest.raises(SpecError, match="spread evenly"):
        submit(on_cpus, "parallel.processes=3")
    with pytest.raises(SpecError, match="too few"):
        submit(Slurm(gpus="8", cpus=4))
    with pytest.raises(SpecError, match="tp"):
        submit(Slurm(gpus="3"), "parallel.tp=2")


def test_a_dry_run_shows_the_container_and_its_mounts(tmp_path, monkeypatch, caplog):
    for name in ("project", "work", "rows"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    (tmp_path / "link").symlink_to(tmp_path / "rows")
    write_rows(tmp_path / "rows/a.jsonl", [chat_row("Q", "A")])

    def scripts(image, **keys):
        keys |= {"WORKSPACE": "../work", "TRAIN_FILE": tmp_path / "link/a.jsonl", "HF_TOKEN": "hf_secret"}
        config = configure(tmp_path / "project", CONTAINER_IMAGE=image, **keys)
        return tunewright.submit_cookbook(config, slurm=Slurm(account="team", time="1:00:00"), dry_run=True).scripts

    found = scripts("registry.example/team/tunewright:1")
    mounts = ",".join(f"{tmp_path / name}:{tmp_path / name}" for name in ("link", "project", "rows", "work"))
    assert {"--container-image=registry.example#team/tunewright:1", f"--container-mounts={mounts}"} < {
        *srun_of(found["train"])
    }
    assert [name for name, text in found.items() if "--gpus-per-node=1" in text] == ["train", "try"]
    assert [name for name, text in found.items() if "HF_HUB_OFFLINE" not in text] == ["download", "dataprep"]
    assert all("--account=team" in text and "hf_secret" not in text for text in found.values())
    assert f"--container-image={tmp_path}/project/ours.sqsh" in srun_of(scripts("ours.sqsh")["train"])
    with caplog.at_level(logging.WARNING):
        assert "--container" not in scripts("registry.example/nvidian/nemo:26.10.rc4")["train"]
    assert "has no Tunewright" in caplog.text and not any((tmp_path / "work").iterdir())
