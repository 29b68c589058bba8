"""Which bases the serving engine can attach a LoRA to."""

from modelyard.schemas.service import engine_label
from modelyard.serving.engines import serving_engine
from modelyard.settings import Settings

# vLLM silently skips a layer that it has under another name, so not all its SupportsLoRA are here.
_IN_BOTH = (
    *("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3", "Gemma", "Gemma2", "Gemma3"),
    *("Granite", "Cohere", "Cohere2"),
)
_IN_THE_PREDICTOR = ("Bloom", "GPTNeoX", "Lfm2", "Olmo2", "Phi", "SmolLM3", "Starcoder2")
_WITH_A_TOWER = {"Gemma3ForConditionalGeneration"}
ARCHITECTURES = {
    "predictor": {f"{name}ForCausalLM" for name in (*_IN_BOTH, *_IN_THE_PREDICTOR)} | _WITH_A_TOWER,
    "vllm": {f"{name}ForCausalLM" for name in _IN_BOTH} | _WITH_A_TOWER,
}


def engine_obstacle(settings: Settings, architecture: str, scheme: str) -> tuple[str, str] | None:
    """Why no adapter can be attached to such a base, and any cure but merging. Blocks."""
    engine, on_gpu = serving_engine(settings)
    if architecture not in ARCHITECTURES[engine]:
        return f"Adapters on {architecture} are not known to work in {engine_label(engine)}.", ""
    if engine == "vllm" and not on_gpu and scheme == "w8a8":
        return "On a CPU, vLLM cannot run an adapter on a w8a8 base.", "use the scheme w4a16"
    return None
