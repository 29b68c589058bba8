# modelyard submit examples/sweep.yaml --wait
model_repo: HuggingFaceTB/SmolLM2-135M-Instruct
model_name: smol
generation_params:
  top_k: 50
sweep:
  temperature: [0.7, 1.0]
  min_p: [0, 0.05]
