"""What a comparison is asked, from the files and names that a user gives."""

import os
import random
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from modelyard.documents import MAX_DOCUMENT_BYTES, read_text
from modelyard.errors import PermanentError
from modelyard.schemas.comparison import JudgeChoice, Question
from modelyard.schemas.mistakes import explain
from modelyard.schemas.source import is_folder

USUAL_ROWS = 200

Data = str | os.PathLike[str]


def make_question(
    data: Data | None, judge: str | JudgeChoice | None, rows: int = USUAL_ROWS
) -> Question:
    """Blocks. Of more than `rows` rows, the same ones are drawn each time."""
    from modelyard.documents.examples import read_examples

    judge = make_judge(judge) if isinstance(judge, str) else judge
    if data is None:
        return Question(judge=judge)
    examples, notes = read_examples(path := Path(data).expanduser())
    if rows < 1:
        raise PermanentError("bad_file", f"{rows} rows of {path} are too few to compare on.")
    if len(examples) > rows:
        notes = [f"{rows:,} of its {len(examples):,} rows were drawn. --rows takes more.", *notes]
        examples = sorted(random.Random(0).sample(examples, rows), key=lambda each: each.line)
    try:
        return Question(examples=examples, data_name=path.name, judge=judge, notes=notes)
    except ValidationError as error:
        message = f"Cannot compare on {path}: {explain(error, Question)}"
        raise PermanentError("bad_file", message) from error


def read_rubric(path: Path) -> str:
    from modelyard.documents.examples import reading

    with reading(path):
        return read_text(path, MAX_DOCUMENT_BYTES).strip()


def make_judge(name: str, **options: Any) -> JudgeChoice:
    """The services have another working folder, so they get no relative path."""
    if is_folder(name) or (name.lower() != "me" and Path(name).is_dir()):
        name = str(Path(name).expanduser().absolute())
    try:
        return JudgeChoice(name=name, **{k: it for k, it in options.items() if it is not None})
    except ValidationError as error:
        message = f"Bad judge: {explain(error, JudgeChoice)}"
        raise PermanentError("bad_submission", message) from error
