# modelyard submit examples/submission.yaml --wait
model_repo: HuggingFaceTB/SmolLM2-135M-Instruct
model_name: smol-chatml
formatter:
  memory_template: "<|im_start|>system\n{memory}<|im_end|>\n"
  prompt_template: "<|im_start|>user\n{prompt}<|im_end|>\n"
  bot_template: "<|im_start|>assistant\n{bot_name}: {message}<|im_end|>\n"
  user_template: "<|im_start|>user\n{user_name}: {message}<|im_end|>\n"
  response_template: "<|im_start|>assistant\n{bot_name}:"
  truncate_by_message: true
generation_params:
  temperature: 0.8
  min_p: 0.05
  stopping_words: ["\n", "<|im_end|>"]
