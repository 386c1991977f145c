"""torchrun for a pod. It exits with the status of a worker that failed, and adds nothing to that one's error."""

import logging
import os
import sys

from tunewright.runs.child import collect_less

_LEVEL = "TORCH_CPP_LOG_LEVEL"


def main() -> int:
    """torch reads the level on import. Its store would print a stack whenever another node ends first."""
    collect_less()
    variables, os.environ[_LEVEL] = dict(os.environ), "ERROR"
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    del os.environ[_LEVEL]
    os.environ.update(variables)
    logging.disable()
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except ChildFailedError as error:
        statuses = [failure.exitcode for failure in error.failures.values()]
        status = min(statuses, key=lambda status: (status < 0, status))  # it ends the others with a signal
        return status if status > 0 else 128 - status
    except Exception as error:  # the pods did not meet, or torchrun itself was told to stop
        print(f"torchrun stopped: {error}", file=sys.stderr)
        return os.EX_TEMPFAIL
    return 0


if __name__ == "__main__":
    sys.exit(main())
