"""What the scorer's tests put around it: tiny real classifiers, a moderation server, a record."""

import contextlib
from dataclasses import dataclass, field

from aiohttp import web

from modelyard.schemas import events
from modelyard.schemas.prompting import GenerationParams
from modelyard.stores.opening import open_store
from tests.inference.tiny_tokenizers import tokenizer_files
from tests.records import ARTIFACT, after, checked, pending, quantized, ready

ID = "org-model_v1"


def build_classifier(folder, labels=("reward",), *, bias=None, template=False, **config):
    """A random Llama. With a `bias`, a BERT whose logits are just that."""
    import torch
    import transformers

    from tests.tiny_models import VOCAB_SIZE, save_tokenizer

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    settings = transformers.AutoConfig.for_model(
        "llama" if bias is None else "bert",
        vocab_size=VOCAB_SIZE,
        num_attention_heads=2,
        max_position_embeddings=128,
        initializer_range=0.5,
        id2label=dict(enumerate(labels)),
        **sizes | config,
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_config(settings)
        if bias is not None:
            model.classifier.weight.zero_()
            model.classifier.bias.copy_(torch.tensor(bias))
    model.save_pretrained(folder)
    save_tokenizer(folder, chat_template=template)
    return folder


@dataclass
class Moderation:
    """Flags texts with the word `rude`. It has never been compared with OpenAI's own endpoint."""

    url: str = ""
    status: int = 200
    result: dict | None = None
    requests: list = field(default_factory=list)

    async def answer(self, request):
        body = await request.json()
        self.requests.append(body | {"key": request.headers.get("Authorization")})
        results = [
            {
                "flagged": "rude" in text,
                "categories": {"harassment": "rude" in text, "sexual": False},
                "category_scores": {"harassment": 0.9 if "rude" in text else 0.2, "sexual": 0},
            }
            if self.result is None
            else self.result
            for text in body["input"]
        ]
        return web.json_response({"results": results}, status=self.status)


@contextlib.asynccontextmanager
async def moderation_server():
    server, app = Moderation(), web.Application()
    app.router.add_post("/v1/moderations", server.answer)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    try:
        yield server
    finally:
        await runner.cleanup()


async def deploy(yard, endpoint, *evaluations, name=ID, best_of=1, **fields):
    """Put a model on the bus as deployed at `endpoint`, with these evaluations to come."""
    async with open_store(yard.settings, yard.state.installation) as store:
        for file, data in tokenizer_files(template=None).items():
            await store.write(ARTIFACT.key, file, data)
    params = GenerationParams(max_input_tokens=64, max_output_tokens=16, best_of=best_of)
    record = after(pending(name, **fields), quantized(generation_params=params))
    await yard.state.records.create(after(record, ready(endpoint=endpoint)))
    event = checked(endpoint=endpoint).model_copy(update={"evaluations": evaluations})
    return await yard.state.records.commit(name, event)


async def retry(yard, stage):
    await yard.state.requests.ask(await yard.state.records.get(ID), events.StageRetry(stage=stage))
