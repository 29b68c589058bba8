"""A fine-tuner's session with Chai's client. It runs in that client's own environment."""

import json
import sys
from pathlib import Path

import chai_guanaco as chai
from chai_guanaco import chat, feedback, formatters, submit, utils

url, key, rivals_key, hub_token, results = sys.argv[1:]
utils.BASE_URL = chat.BASE_URL = feedback.BASE_URL = url
Path(utils.guanaco_data_dir(), "developer_key.json").write_text(key)  # as its `login` does

submitter = chai.ModelSubmitter(verbose=True)
submitter._sleep_time = 0.02  # it asks at every 20th turn, which would be every 10 s
submission_id = submitter.submit(
    {
        "model_repo": "org/private",
        "model_name": "Tiny",
        "hf_auth_token": hub_token,
        "formatter": formatters.VicunaFormatter(),
        "generation_params": {"temperature": 0.9, "top_k": 20, "stopping_words": ["\n"]},
    }
)
seen = {"id": submission_id, "deployed": chai.get_my_submissions()}
chai.SubmissionChatbot(submission_id).chat("leo", show_model_input=True)
input("Over to the test.")
seen["feedback"] = chai.get_feedback(submission_id).df.to_dict("records")
# The client's writing-speed figure fails on conversations without times, which a rival never gets.
board = chai.get_leaderboard(max_workers=1, developer_key=rivals_key)
seen["leaderboard"] = json.loads(board.to_json(orient="records"))
chai.deactivate_model(submission_id)
seen["deactivated"] = chai.get_my_submissions()
submit.teardown_model(submission_id)
Path(results).write_text(json.dumps(seen))
