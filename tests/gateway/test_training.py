"""TRL's own trainers, on what the gateway exports."""

import math

import pytest
import torch

from tests.gateway.harness import Site
from tests.tiny_models import build_model

# As Mistral's and Llama 2's do, it refuses turns that do not alternate.
STRICT = (
    "{% set first = 1 if messages[0].role == 'system' else 0 %}{% for m in messages %}"
    "{% if loop.index0 >= first and m.role != ['user', 'assistant'][(loop.index0 - first) % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAIVERSE = {
    "memory": "A lighthouse keeper.",
    "bot_name": "Ann",
    "chat_history": [
        {"sender": "Ann", "message": "Ahoy."},
        {"sender": "user", "message": "Hello"},
        {"sender": "user", "message": "Ça va ? 🌊"},
    ],
}
CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
OPENAI = {
    "messages": [
        {"role": "developer", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"type": "text", "text": "When is high tide?"}],
            "name": "Tom",
        },
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "At noon.", "tool_call_id": "1"},
    ]
}


@pytest.mark.parametrize("form", ["dpo", "kto"])
async def test_trls_trainer_takes_a_step_on_the_export(form, yard, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # TRL reports its use
    monkeypatch.setenv("CI", "1")
    import datasets  # slow, and each worker collects this file
    import trl

    async with Site(yard, keep_battle_text=True) as site:
        await site.deploy("alpha", reply="Apples.")
        await site.deploy("beta", reply="Berries.")
        for body, up in ((CHAIVERSE, True), (OPENAI, False)):
            battle = await site.vera.post("/battles", body)
            await site.vera.post(f"/battles/{battle['battle_id']}/vote", {"winner": "model_a"})
            history = [*CHAIVERSE["chat_history"], {"sender": "Ann", "message": f"Well, {up}."}]
            thumb = CHAIVERSE | {"chat_history": history, "thumbs_up": up}
            await site.vera.post("/feedback/alpha", thumb)
        file = tmp_path / "rows.jsonl"
        file.write_text((await site.admin.send("GET", f"/votes?format={form}")).text)

    rows = datasets.Dataset.from_json(str(file), cache_dir=str(tmp_path / "datasets"))
    model = build_model(tmp_path / "model", dtype=torch.float32, chat_template=STRICT)
    config = getattr(trl, f"{form.upper()}Config")(
        output_dir=tmp_path / "run",
        max_steps=1,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = getattr(trl, f"{form.upper()}Trainer")(str(model), args=config, train_dataset=rows)
    before = trainer.model.lm_head.weight.detach().clone()
    done = trainer.train()
    assert (len(trainer.train_dataset), done.global_step) == (2, 1)
    # Before its first step the policy is its own reference, which fixes each loss.
    assert done.training_loss == pytest.approx({"dpo": math.log(2), "kto": 0.5}[form], abs=1e-3)
    assert not torch.equal(trainer.model.lm_head.weight, before)
