"""The `command` step: a program that runs on the lease's cores."""

from collections.abc import Sequence
from dataclasses import replace

from sublet.model.lease import Grant
from sublet.model.stack import Command


def in_lease(command: Command, lease: int, grant: Grant, hosts: Sequence[str]) -> Command:
    """The command as one part runs it: in the caller's environment, and told what it was given."""
    told = {
        "PWD": command.folder,
        "SUBLET_LEASE": str(lease),
        "SUBLET_PART": str(grant.part),
        "SUBLET_CPUS": grant.cpus,
        "SUBLET_HOSTS": ",".join(hosts),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, grant.gpus)),
    }
    return replace(command, environment=command.environment | told)
