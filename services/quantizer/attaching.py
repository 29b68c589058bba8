"""Decides whether a LoRA is attached to its base or merged into it, and says why."""

from dataclasses import dataclass
from typing import NamedTuple

from modelyard.errors import PermanentError
from modelyard.schemas.checkpoint_files import GENERATION_CONFIG
from modelyard.schemas.events import AdapterUse
from modelyard.schemas.record import Record
from modelyard.schemas.sharing import ADAPTER_RANKS
from modelyard.services.quantizer.adapter_configs import without_ends
from modelyard.services.quantizer.plan import Plan, plan_base
from modelyard.services.quantizer.sources import parse_json
from modelyard.serving.adapter_support import engine_obstacle
from modelyard.settings import Settings
from modelyard.state.router import Router
from modelyard.system.threads import off_loop


class Obstacle(NamedTuple):
    """What keeps an adapter from being attached."""

    reason: str
    cure: str = ""
    """Other than merging."""

    def refusal(self, record: Record) -> PermanentError:
        if record.adapter:
            start = "The adapter was attached, which a redeploy keeps, but it no longer can be."
        else:
            start = "The adapter cannot be attached."
        cure = f", or {self.cure}" if self.cure else ""
        return PermanentError(
            "cannot_attach", f"{start} {self.reason} Resubmit with adapter set to merge{cure}."
        )


@dataclass(frozen=True)
class AdapterChooser:
    settings: Settings
    router: Router

    async def choose(self, record: Record, plan: Plan) -> tuple[AdapterUse, Plan | None]:
        """What becomes of the LoRA in `plan`, and the plan of its base if it is attached."""
        settled = _settled(record)
        if settled and settled.how == "merged":
            return settled, None
        found = _adapter_obstacle(plan) or await _servable_base(plan)
        if isinstance(found, Plan):
            found = await self.serving_obstacle(found.model.architecture, found.scheme) or found
        if isinstance(found, Obstacle):
            if settled:
                raise found.refusal(record)
            return AdapterUse(how="merged", why=found.reason), None
        if settled:
            return settled, found
        if record.submission.alone:
            why = "The submission is to be served alone, so no base would be shared."
        elif not self.settings.share_services:
            why = "The setting share_services is off, so no base would be shared."
        else:
            why = "Its base can then be shared with other submissions."
            return AdapterUse(how="attached", why=why), found
        return AdapterUse(how="merged", why=why), None

    async def serving_obstacle(self, architecture: str, scheme: str) -> Obstacle | None:
        if found := await off_loop(lambda: engine_obstacle(self.settings, architecture, scheme)):
            return Obstacle(*found)
        if await self.router.url() is None:
            return Obstacle(
                "No gateway has run, and without one its endpoint would lead to the bare base.",
                "start the gateway",
            )
        return None


def _settled(record: Record) -> AdapterUse | None:
    """The way that is not open to choice. A redeploy keeps it, or a rating would change weights."""
    if record.adapter:
        return record.adapter
    if record.model is not None:
        return AdapterUse(how="merged", why="It had weights of its own before this redeploy.")
    if (asked := record.submission.adapter) == "auto":
        return None
    how = "merged" if asked == "merge" else "attached"
    return AdapterUse.model_validate({"how": how, "why": "The submission asks for that."})


def _adapter_obstacle(plan: Plan) -> Obstacle | None:
    assert plan.adapter is not None
    if plan.layout.experts or any(".experts." in weight.name for weight in plan.weights):
        return Obstacle("Its base is a mixture of experts.")
    if plan.calibration and plan.scheme == "w8a8":
        return Obstacle(
            "Calibrating w8a8 rescales the inputs of the layers that the adapter changes.",
            "turn calibrate off",
        )
    if whole := min(plan.adapter.replacements, default=None):
        return Obstacle(f"It holds whole tensors, such as {whole}, and not only low-rank pairs.")
    if any(delta.magnitude for delta in plan.adapter.deltas.values()):
        return Obstacle("It is a DoRA, which also rescales its base's weights.")
    if other := min(plan.adapter.deltas.keys() - plan.layout.linear, default=None):
        return Obstacle(f"It changes {other}, which is no linear layer inside the decoder.")
    if (rank := plan.adapter.rank) > (most := max(ADAPTER_RANKS)):
        return Obstacle(f"Its rank is {rank}, and a server takes {most} at most.")
    return None


async def _servable_base(plan: Plan) -> Plan | Obstacle:
    """The base's plan, if a server with the base's tokenizer treats text as the adapter needs."""
    try:
        base = await plan_base(plan)
    except PermanentError as error:
        if "tokenizer" not in error.code and error.code != "damaged_file":
            raise
        return Obstacle("Its base has no usable tokenizer or generation config of its own.")
    configs = [parse_json("config.json", each.small_files["config.json"]) for each in (plan, base)]
    if without_ends(configs[0]) != without_ends(configs[1]):
        return Obstacle("Its config.json gives the model another context than its base has.")
    ours, theirs = plan.tokenizer.traits, base.tokenizer.traits
    if trait := next((name for name in ours if ours[name] != theirs[name]), None):
        return Obstacle(f"Its tokenizer differs from its base's in {trait}.")
    if _end_tokens(plan) != _end_tokens(base):
        return Obstacle(
            f"Its {GENERATION_CONFIG} or config.json names other end tokens than its base has."
        )
    return base


def _end_tokens(plan: Plan) -> set[str]:
    for name in (GENERATION_CONFIG, "config.json"):
        listed = parse_json(name, plan.small_files.get(name, b"{}")).get("eos_token_id")
        if listed is not None:
            break
    ids = [plan.tokenizer.end_id, *(listed if isinstance(listed, list) else [listed])]
    return {str(number) for number in ids if number is not None}
