"""Removes an upload with its last user, and those that nobody has come to use."""

from dataclasses import dataclass

from modelyard.schemas.events import SubmissionTorndown
from modelyard.services.deleter.removal import Remover, each_for_itself
from modelyard.state import State
from modelyard.state.uploads import KEY_PREFIX, shelf_of_stored, shelf_of_upload
from modelyard.worker import Job


@dataclass(frozen=True)
class UploadRemover:
    state: State
    remover: Remover

    async def tear_down(self, job: Job) -> SubmissionTorndown:
        """Remove all else, and then every uploaded file that no other submission uses."""
        torndown = await self.remover.tear_down(job)
        if upload_id := job.record.submission.upload_id:
            await self.state.uploads.leave(upload_id, job.record)
            await self._remove_unshelved(KEY_PREFIX + shelf_of_upload(upload_id))
        return torndown

    async def sweep(self) -> None:
        uploads = self.state.uploads
        for shelf_id, shelf in [entry async for entry in uploads.shelves()]:
            await uploads.drop_abandoned(shelf_id)
            for upload_id, upload in shelf.uploads.items():
                for user in upload.users:  # one may have joined late, after its teardown
                    record = await self.state.records.get(user)
                    if record is not None and record.status == "torndown":
                        await uploads.leave(upload_id, record)
        await self._remove_unshelved(KEY_PREFIX)

    async def _remove_unshelved(self, prefix: str) -> None:
        """A file is shelved before it is stored, so one that is listed and not shelved is dead."""
        listed = {key for key in await self.remover.store.keys() if key.startswith(prefix)}
        for shelf_id in set(map(shelf_of_stored, listed)):
            listed -= {f.key for f in (await self.state.uploads.shelf(shelf_id)).files.values()}
        await each_for_itself(map(self.remover.remove_artifact, listed))
