"""An image, and the progress of fetching one."""

from typing_extensions import TypedDict

from sublet.protocol.views.errors import Error


class ImageView(TypedDict):
    name: str
    owner: str
    digest: str
    size_bytes: int
    format: str
    disk_bytes: int
    """Its size as a guest sees it."""
    added: str
    is_public: bool
    is_damaged: bool
    source: str | None


class FetchEvent(TypedDict, total=False):
    """One line of a fetch: how far it has come, or at its end the image or the error."""

    received_bytes: int
    size_bytes: int | None
    image: ImageView
    error: Error
    status: int
    """The one that the error would have had as an answer."""
