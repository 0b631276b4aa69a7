"""The `vm` step: a virtual machine that runs until it powers off or its lease ends."""

from collections.abc import Mapping

from sublet.model.images import ImageRecord
from sublet.model.units import MIB, format_size
from sublet.qemu.settings import GuestSettings
from sublet.stack.contract import StepType
from sublet.steps.programs import Ready, references


class VmSettings(GuestSettings):
    ready: Ready | None = None


class Vm(StepType):
    Settings = VmSettings
    image_keys = ("image", "kernel", "initrd")
    is_a_guest = True
    yields = {"ports": dict, "console": str, "accelerator": str}
    """`ports` is as in {"22": "127.0.0.1:40022"}, and `accelerator` is "kvm" or "tcg"."""

    def __init__(self, settings: VmSettings) -> None:
        super().__init__(settings)
        self.requires = references([[getattr(settings, key) or "" for key in self.image_keys]])

    def disk_bytes(self, images: Mapping[str, ImageRecord]) -> int:
        wanted, least = self.settings.disk, images["image"].disk_bytes if "image" in images else 0
        if wanted and wanted < least:
            raise ValueError(f"disk is {format_size(wanted)}, but its image needs {format_size(least)}.")
        size_bytes: int = wanted or least
        return size_bytes and size_bytes + size_bytes // 4096 + MIB
