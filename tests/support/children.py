"""Training in processes that die at chosen moments."""

import itertools
import multiprocessing
import os
import signal
import sys
from pathlib import Path

from tunewright.runs import atomic
from tunewright.training.launch import train
from tunewright.weights import io

# Children start from a clean server that has imported everything once. Before Python 3.12.8, it ignores sys.path.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["support.preloaded"])
_OPERATIONS = ("open", "os.mkdir", "os.rename", "os.remove", "shutil.rmtree")


def resume(spec, folder):
    train(spec, folder, resume=True)


def _die_at(moment, folder):
    count = itertools.count(1)

    def watch(event, arguments):
        if event in _OPERATIONS and str(folder) in str(arguments[0]) and next(count) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def die_at_operation(moment, spec, folder):
    _die_at(moment, folder)
    train(spec, folder)


def die_while_writing(name, spec, folder):
    write, count = io.write_tensors, itertools.count(1)

    def dying(path, tensors, make, *others, **metadata):
        def make_or_die(key):
            if name in str(path) and next(count) == 30:
                os.kill(os.getpid(), signal.SIGKILL)
            return make(key)

        write(path, tensors, make_or_die, *others, **metadata)

    io.write_tensors = dying
    train(spec, folder)


def fill(folder, names):
    with atomic.only_new_folder(folder) as draft:
        for name in names:
            (draft / name).write_text(name)


def die_while_filling(folder, moment):
    _die_at(moment, folder.parent)
    fill(folder, ["config.json", "a", "z"])
