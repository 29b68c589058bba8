"""Submit a checkpoint to the running stack, say hello to it, and tear it down again."""

import sys

from modelyard import SyncClient

if len(sys.argv) != 2:
    sys.exit(f"Usage: python {sys.argv[0]} FOLDER_OR_HUB_ID")

client = SyncClient()
record = client.submit(sys.argv[1], generation_params={"temperature": 0.8}, wait=True)
if record.error:
    sys.exit(record.error.message)
print(client.chat(record.submission_id, "Hello!").text)
print(client.teardown(record.submission_id, wait=True).status)
