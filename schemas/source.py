"""How a model is named: a Hub id, `id@revision`, a pasted Hub URL, or a folder."""

import re
from urllib.parse import unquote, urlsplit

_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_HUB_ID = re.compile(rf"(?:{_NAME}/)?{_NAME}", re.ASCII)
_HUB_HOSTS = {"huggingface.co", "www.huggingface.co", "hf.co"}
_PAGES_WITH_A_REVISION = {"tree", "blob", "resolve", "raw", "commit", "commits"}


def is_folder(model: str) -> bool:
    """Whether this names a folder. Only the spelling counts, so every machine agrees."""
    return model in {".", ".."} or model.startswith(("/", "./", "../", "~"))


def parse_model(text: str) -> tuple[str, str | None]:
    """Split a model's name into its Hub id or folder, and the revision that it names, if any.

    Raises ValueError if it is neither.
    """
    text = text.strip()
    if is_folder(text):
        return text, None
    revision: str | None
    if "://" in text or text.partition("/")[0].rpartition("@")[2].lower() in _HUB_HOSTS:
        repo, revision = _parse_url(text)
    else:
        repo, _, revision = text.partition("@")
        repo = repo.removesuffix("/")
    if not _HUB_ID.fullmatch(repo) or "--" in repo or ".." in repo:
        raise ValueError(
            f"{text!r} is neither a Hub model nor a folder. Give an id like org/name, the "
            "model's URL, or a path that starts with /, ./ or ~."
        )
    return repo, revision or None


def _parse_url(text: str) -> tuple[str, str | None]:
    url = urlsplit(text if "://" in text else f"https://{text}")
    parts = [unquote(part) for part in url.path.split("/") if part]
    if "@" in url.netloc:  # it would be kept for good, in the event and on the record
        raise ValueError(
            "The model's URL holds a user or a token. Leave that out, and use HF_TOKEN or "
            "hf_auth_token."
        )
    if url.hostname not in _HUB_HOSTS:
        raise ValueError(
            f"The model's URL is on {url.hostname or 'no host'}, not huggingface.co. Give its id, "
            "like org/name; the operator can name another Hub in HF_ENDPOINT."
        )
    if parts[:1] in (["datasets"], ["spaces"], ["collections"]):
        raise ValueError(f"{url.path} is one of the Hub's {parts[0]}. Give a model's URL.")
    # The oldest models, such as gpt2, have no owner.
    id_length = 1 if len(parts) > 2 and parts[1] in _PAGES_WITH_A_REVISION else 2
    repo, page = "/".join(parts[:id_length]).removesuffix(".git"), parts[id_length:]
    if len(page) < 2 or page[0] not in _PAGES_WITH_A_REVISION:
        return repo, None
    return repo, "/".join(page[1:4]) if page[1] == "refs" else page[1]
