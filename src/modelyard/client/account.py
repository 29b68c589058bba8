"""Whose a client's submissions are, and how many more it may make."""

from typing import NamedTuple

from modelyard.errors import PermanentError


class Account(NamedTuple):
    """The defaults are the operator's, who has no name and no quota."""

    developer: str | None = None
    live: int = 0
    most: int | None = None
    upload_bytes_left: int | None = None

    def require_room(self, places: int, upload_bytes: int) -> None:
        """For all of a command's candidates, before the first is sent."""
        if places and self.most is not None and self.live + places > self.most:
            raise PermanentError(
                "quota_reached",
                f"The candidates need {places} more of your {self.most} places, and {self.live} "
                "are in use. Name fewer, or deactivate or tear down others first.",
            )
        if self.upload_bytes_left is not None and upload_bytes > self.upload_bytes_left:
            raise PermanentError(
                "quota_reached",
                f"The candidates have {upload_bytes:,} bytes to upload, and your quota has "
                f"{self.upload_bytes_left:,} left. Name fewer, or tear down uploaded submissions.",
            )
