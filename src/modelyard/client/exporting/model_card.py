"""The README.md of an exported model: what it is, what was measured, and how to run it."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

import yaml

from modelyard.client.exporting.privacy import public_name, public_text
from modelyard.client.exporting.sampling import Usage
from modelyard.client.exporting.weights import Weights
from modelyard.schemas.comparison import Comparison, Interval, JudgeChoice
from modelyard.schemas.flags import flags_in_words
from modelyard.schemas.record import Record
from modelyard.schemas.source import is_folder, parse_model
from modelyard.schemas.upload import is_upload

_Fact = tuple[str, str]

_MARKUP = re.compile(r"[\\`*\[\]<>#|&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\w):(?=//)|(?<=www)\.|@")
_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+")
_EXAMPLE = """```python
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "."  # this folder, or its id on the Hub
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name)
messages = [{"role": "user", "content": "Hello! Who are you?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs, tokenizer=tokenizer)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```"""


def model_card(
    record: Record, weights: Weights, usage: Usage, comparison: Comparison | None
) -> str:
    parts = [
        f"---\n{yaml.safe_dump(_metadata(record, weights), sort_keys=False)}---",
        f"# {_text(public_text(public_name(record.model_name)))}",
        _table(_identity(record, weights)),
    ]
    figures = [*_compared(record, comparison), *_measured(record)]
    if figures or weights.notes:
        parts += ["## Figures", *map(_text, weights.notes), _table(figures)]
    needs = "" if weights.manifest.scheme == "none" else " It needs `compressed-tensors`."
    parts += [
        "## Use",
        f"Serve it with `vllm serve`, or load it in transformers.{needs}",
        _EXAMPLE,
        "Both take their sampling from `generation_config.json`:",
        f"```json\n{json.dumps(usage.generation_config, sort_keys=True)}\n```",
        "\n".join(f"- {_text(note)}" for note in usage.notes),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _metadata(record: Record, weights: Weights) -> dict[str, Any]:
    """No licence, since only the publisher knows it."""
    scheme, metadata = weights.manifest.scheme, dict[str, Any]()
    if base := _on_hub(weights.base_model if record.adapter else record.model_repo):
        metadata["base_model"] = base
        if record.adapter or scheme != "none":
            metadata["base_model_relation"] = "finetune" if record.adapter else "quantized"
    return metadata | {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["modelyard", *([] if scheme == "none" else ["compressed-tensors", scheme])],
    }


def _on_hub(model: str | None) -> str | None:
    return None if not model or is_folder(model) or is_upload(model) else parse_model(model)[0]


def _identity(record: Record, weights: Weights) -> Iterator[_Fact]:
    manifest, fidelity = weights.manifest, weights.manifest.fidelity
    yield "Model", f"{manifest.model.architecture}, {manifest.model.num_parameters:,} parameters"
    if source := _on_hub(record.model_repo):
        commit = f", at commit {record.model_revision[:12]}" if record.model_revision else ""
        yield "Source", source + commit
    if record.adapter:
        yield "Adapter", f"A LoRA, merged into {_on_hub(weights.base_model) or 'its base'}"
    if training := record.submission.training:
        step = "" if training.step is None else f", step {training.step:,}"
        yield "Training run", public_text(public_name(training.run)) + step
        if training.eval_loss is not None:
            yield "The trainer's eval_loss", f"{training.eval_loss:.4f}"
    how = f", {manifest.calibration.describe()}" if manifest.calibration else ""
    yield "Quantization", manifest.scheme + how
    if (error := fidelity.mean_relative_error) is not None:
        worst = f"{fidelity.worst_relative_error:.2%}"
        yield "Relative error of the weights", f"{error:.2%} on average, {worst} at worst"
    if fidelity.kl is not None:
        agreement = f"top-1 agreement {fidelity.top1_agreement:.1%}"
        yield "Against the unquantized model", f"KL {fidelity.kl:.3g}, {agreement}"


def _compared(record: Record, comparison: Comparison | None) -> Iterator[_Fact]:
    if comparison is None:
        return
    row = next(row for row in comparison.rows if row.submission_id == record.submission_id)
    judge, count = comparison.judge, len(comparison.rows)
    names = [comparison.data_name, *(each.model_repo for each in comparison.rows)]
    names += filter(None, [judge.name, judge.model]) if judge else []
    label, data = public_text(row.label, names), PurePosixPath(comparison.data_name).name
    among = f", one of {count} candidates," if count > 1 else ""
    when = f"{comparison.timestamp:%Y-%m-%d}"
    yield "Compared", f"As {label}{among} on {comparison.examples:,} examples of {data}, on {when}"
    if _is_remade_since(record, comparison):
        yield "Since then", "Its weights were made again from their source, which may have changed"
    if row.loss is not None:
        interval = _interval(row.loss_interval, ".4f", "paired 95% interval")
        yield "Held-out loss", f"{row.loss:.4f} {comparison.loss_unit}{interval}"
    if row.win_rate is not None:
        yield "Win rate", f"{row.win_rate:.1%}{_interval(row.win_interval, '.1%')}"
    if judge and comparison.judging:
        pairs = f"{comparison.judging.pairs:,} pairs"
        if (agreement := comparison.judging.self_agreement) is not None:
            pairs += f", of which {agreement:.0%} got the same verdict in both orders"
        yield "Judge", f"{_judge(judge)}, on {pairs}"
    if comparison.verdict:
        yield "Verdict", public_text(comparison.verdict, names)
    yield "Flags in the comparison", flags_in_words(row.flags) or "none"


def _is_remade_since(record: Record, comparison: Comparison) -> bool:
    run, artifact = record.run_of("quantize"), record.artifact
    if record.generation == 1 or not (run and run.start and artifact) or artifact.reused:
        return False
    return comparison.timestamp < run.start


def _judge(judge: JudgeChoice) -> str:
    if judge.kind == "me":
        return "One person, voting blind"
    if judge.kind == "reward":
        return f"Model-labelled, by the reward model {public_name(judge.name)}"
    return f"Model-labelled, by {public_name(judge.model) if judge.model else 'a chat model'}"


def _measured(record: Record) -> Iterator[_Fact]:
    if record.flags:
        yield "Flags in the stress check", flags_in_words(record.flags)
    if record.status == "failed" and record.error:
        yield "Serving", f"It failed at the {record.error.stage} stage"
    if (score := record.family_friendly) and score.score is not None:
        share = f"{score.score:.1%}{_interval(score.interval, '.1%')}"
        yield "Family-friendly replies", f"{share} of {score.count:,}, model-labelled"
    if rating := record.rating:
        elo = f"{rating.celo_rating:.0f}{_interval(rating.celo_interval, '.0f')}"
        yield "Rating", f"{elo}, from {rating.num_battles:,} battles in one installation's arena"
    if (profile := record.profile) and profile.latencies:
        gpus = ", ".join(f"{n} x {name}" for name, n in (record.gpu_counts or {}).items())
        where = gpus if gpus and profile.device != "cpu" else "a CPU"
        first = min(profile.latencies, key=lambda level: level.batch_size)
        most = max(profile.latencies, key=lambda level: level.throughput)
        yield (
            "Speed",
            f"On {where}, {first.latency_mean:.2f} s a request with {first.batch_size} at once, "
            f"and {most.throughput:.2f} requests a second with {most.batch_size}. A request had "
            f"{profile.input_tokens or record.max_input_tokens:,} tokens in, and "
            f"{profile.best_of or record.best_of} x "
            f"{profile.output_tokens or record.max_output_tokens:,} out",
        )


def _interval(interval: Interval | None, form: str, name: str = "95% interval") -> str:
    return f" ({name}: {interval[0]:{form}} to {interval[1]:{form}})" if interval else ""


def _table(facts: Iterable[_Fact]) -> str:
    rows = [f"| {name} | {_text(value)} |" for name, value in facts]
    return "\n".join(["| | |", "| --- | --- |", *rows]) if rows else ""


def _text(text: str) -> str:
    """On one line, and with nothing that Markdown would act on."""
    return _MARKUP.sub(r"\\\g<0>", _UNPRINTABLE.sub(" ", text).strip())
